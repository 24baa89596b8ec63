"""The jobs. Each function prepares one of a given size, and returns the work to be measured."""

import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.growth.models import END, WIDTH, write_checkpoint, write_graph
from modelkiln.cli.verify.verification import verify
from modelkiln.contract import Bundle
from modelkiln.engine import Engine, build
from modelkiln.engine.batch import run_batch
from modelkiln.engine.prompting import Flags
from modelkiln.engine.text.tokenizer import Tokenizer
from modelkiln.export import export
from modelkiln.export.passes import fix_gpu_buffers, merge, slim
from modelkiln.quantize import quantize

Work = Callable[[], object]

_CONTEXT = 1 << 17
_WINDOW = 32  # of attention, whose own work would otherwise be quadratic in the length


@dataclass(frozen=True)
class Inputs:
    """Makes each in `root` when it is first asked for."""

    root: Path

    def output(self, name: str = "output") -> Path:
        return Path(tempfile.mkdtemp(dir=self.root), name)

    def checkpoint(self, layers: int) -> Path:
        return self._kept(f"checkpoint-{layers}", lambda to: write_checkpoint(to, layers))

    def bundle(self, layers: int, dialect: str = "onnxruntime") -> Path:
        write = partial(export, self.checkpoint(layers), dialect=dialect)
        return self._kept(f"bundle-{dialect}-{layers}", write)

    def quantized(self, layers: int) -> Path:
        return self._kept(f"q4-{layers}", lambda to: quantize(self.bundle(layers), to, threads=1))

    def engine(self, layers: int) -> Path:
        return self._kept(f"engine-{layers}", lambda to: build(self.quantized(layers), to))

    def graph(self, tensors: int) -> Path:
        folder = self._kept(f"graph-{tensors}", lambda to: write_graph(to / "g.onnx", tensors // 2))
        return folder / "g.onnx"

    def long_engine(self) -> Path:
        def write(to: Path) -> None:
            checkpoint = write_checkpoint(self.output(), 1, _CONTEXT, _WINDOW)
            bundle = export(checkpoint, self.output()).path
            build(bundle, to, max_input_len=_CONTEXT, max_kv_cache_capacity=_CONTEXT)

        return self._kept("long-engine", write)

    def _kept(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self.root / name).exists():
            write(path)
        return path


def exporting(inputs: Inputs, layers: int) -> Work:
    return partial(export, inputs.checkpoint(layers), inputs.output())


def quantizing(inputs: Inputs, layers: int, **options: Any) -> Work:
    return partial(quantize, inputs.bundle(layers), inputs.output(), threads=1, **options)


def calibrating(inputs: Inputs, layers: int, **options: Any) -> Work:
    (text := inputs.output("text.txt")).write_text(_text(300))
    return quantizing(inputs, layers, calibration=text, **options)


def quantizing_statically(inputs: Inputs, tensors: int) -> Work:
    np.savez(rows := inputs.output("rows.npz"), x0=np.random.default_rng(0).random((4, WIDTH), "f"))
    output = inputs.output("g.onnx")
    return partial(quantize, inputs.graph(tensors), output, "qdq", threads=1, calibration=rows)


def building(inputs: Inputs, layers: int, backend: str) -> Work:
    return partial(build, inputs.quantized(layers), inputs.output(), backend=backend)


def building_standard(inputs: Inputs, layers: int) -> Work:
    return partial(build, inputs.bundle(layers, "standard"), inputs.output(), backend="native")


def loading(inputs: Inputs, layers: int) -> Work:
    folder = inputs.engine(layers)
    return lambda: Engine.load(folder, threads=1).generate("a kiln", max_tokens=1)


def verifying(inputs: Inputs, layers: int) -> Work:
    source = str(inputs.bundle(layers))
    return partial(verify, inputs.engine(layers), source, threads=1)


def rewriting(inputs: Inputs, tensors: int, tool: Callable[[Path, Path], object]) -> Work:
    return partial(tool, inputs.graph(tensors), inputs.output("g.onnx"))


def slimming(inputs: Inputs, layers: int) -> Work:
    graph = Bundle(inputs.bundle(layers, "standard")).graph()
    return partial(slim, graph, inputs.output("g.onnx"))


def tokenizing(inputs: Inputs, characters: int) -> Work:
    return partial(Tokenizer(inputs.checkpoint(1)).encode, _text(characters))


def templating(inputs: Inputs, messages: int) -> Work:
    """Each message spells a special token, which must stay text."""
    turns = [{"role": role, "content": f"a {END} kiln"} for role in ("user", "assistant")]
    return partial(Tokenizer(inputs.checkpoint(1)).encode_chat, turns * (messages // 2))


def prompting(inputs: Inputs, tokens: int) -> Work:
    """The second time, the prompt is in the prefix cache."""
    engine, prompt = Engine.load(inputs.long_engine(), threads=1), _ids(tokens)
    return lambda: [engine.generate(prompt, max_tokens=1) for _ in range(2)]


def streaming(inputs: Inputs, tokens: int) -> Work:
    """The text keeps beginning a stop string, and never ends one."""
    engine, stop = Engine.load(inputs.long_engine(), threads=1), ["a" * 40 + "!", " !", "e!"]
    return partial(engine.generate, "a kiln", max_tokens=tokens, temperature=1, seed=0, stop=stop)


def caching(inputs: Inputs, requests: int) -> Work:
    """The prompts share their first half, and the cache keeps each one's second."""
    engine = Engine.load(inputs.long_engine(), threads=1)
    prompts = [_ids(32) + _ids(33, seed=1 + each) for each in range(requests)]
    return lambda: [engine.generate(prompt, max_tokens=1) for prompt in prompts]


def queueing(inputs: Inputs, requests: int) -> Work:
    """All are submitted before any is read."""
    engine = Engine.load(inputs.long_engine(), threads=1)

    def work() -> object:
        streams = [engine.stream(_ids(4), max_tokens=4) for _ in range(requests)]
        return [list(stream) for stream in streams]

    return work


def batching(inputs: Inputs, requests: int) -> Work:
    chats = [{"messages": [{"role": "user", "content": _text(30, n)}]} for n in range(requests)]
    (file := inputs.output("requests.json")).write_text(json.dumps({"requests": chats}))
    flags = Flags(max_tokens=4, threads=1)
    return partial(run_batch, inputs.long_engine(), file, inputs.output("answers.json"), flags)


def _ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(26), k=count)


def _text(characters: int, seed: int = 0) -> str:
    return "".join(random.Random(seed).choices("abcdefghij  ", k=characters))


@dataclass(frozen=True)
class Case:
    prepare: Callable[[Inputs, int], Work]
    unit: str
    size: int  # of the smaller job


CASES = {
    "export": Case(exporting, "layers", 16),
    "quantize q4": Case(quantizing, "layers", 16),
    "quantize q8": Case(partial(quantizing, mode="q8"), "layers", 16),
    "quantize q4f16": Case(partial(quantizing, mode="q4f16", fp16_cache=True), "layers", 16),
    "quantize qdq": Case(quantizing_statically, "tensors", 100),
    "quantize with --eval": Case(partial(quantizing, evaluate=True), "layers", 6),
    "quantize gptq": Case(partial(calibrating, method="gptq"), "layers", 8),
    "quantize to a size": Case(partial(calibrating, target_size="1GB"), "layers", 4),
    "graph slim": Case(partial(rewriting, tool=slim), "tensors", 100),
    "graph slim of a decoder": Case(slimming, "layers", 6),
    "graph merge": Case(partial(rewriting, tool=merge), "tensors", 200),
    "graph fix-gpu-buffers": Case(partial(rewriting, tool=fix_gpu_buffers), "tensors", 200),
    "build": Case(partial(building, backend="native"), "layers", 16),
    "build from standard operators": Case(building_standard, "layers", 16),
    "build for onnxruntime": Case(partial(building, backend="onnxruntime"), "layers", 16),
    "load": Case(loading, "layers", 16),
    "verify": Case(verifying, "layers", 16),
    "tokenizing": Case(tokenizing, "characters", 100_000),
    "chat template": Case(templating, "messages", 1000),
    "long prompt": Case(prompting, "tokens", 12_000),
    "stop strings": Case(streaming, "tokens", 4000),
    "prefix cache": Case(caching, "requests", 400),
    "queue": Case(queueing, "requests", 1000),
    "batch file": Case(batching, "requests", 400),
}
