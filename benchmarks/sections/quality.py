"""KL divergence from the fp32 model, through each engine's own kernels and cache."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.files import text_digest
from benchmarks.method import (
    CALIBRATED_MODELS,
    INT8_CACHE_MODELS,
    LLAMA,
    LLAMA_IQ4,
    OURS,
    OURS_GPTQ,
    OURS_INT8,
    OURS_SIZED,
    WINDOW,
)
from benchmarks.results import Block
from benchmarks.run import Run, record


def quality(run: Run, model: str) -> Iterator[Block]:
    assert run.text is not None
    block = run.block("quality", model)
    block.note = f"{run.text.name} (SHA-256 {text_digest(run.text)[:12]})"
    scores = {name: _score(run, name, model) for name in our_engines(run, model)}
    scores |= {name: llama_score(run, name, model) for name in llama_files(run, model)}
    for name, (description, figures) in scores.items():
        block.engines[name] = description
        record(block, name, **figures, file_bytes=_file_bytes(run, name, model))
    yield block


def _file_bytes(run: Run, engine: str, model: str) -> int:
    """Of the GGUF file, or of our graph and its data."""
    if engine in (LLAMA, LLAMA_IQ4):
        return run.path(engine, model).stat().st_size
    calibrated = engine in (OURS_GPTQ, OURS_SIZED)
    bundle = run.files.gptq(model, engine == OURS_SIZED) if calibrated else run.files.q4(model)
    return sum(file.stat().st_size for file in (bundle / "onnx").iterdir())


def our_engines(run: Run, model: str) -> list[str]:
    wanted = {
        OURS: True,
        OURS_INT8: model in INT8_CACHE_MODELS,
        OURS_GPTQ: model in CALIBRATED_MODELS,
        OURS_SIZED: LLAMA_IQ4 in llama_files(run, model),
    }
    return [name for name, included in wanted.items() if included]


def llama_files(run: Run, model: str) -> list[str]:
    if LLAMA not in run.peers:
        return []
    return [LLAMA, LLAMA_IQ4] if model in CALIBRATED_MODELS else [LLAMA]


def llama_score(run: Run, engine: str, model: str) -> Any:
    """Kept with the model files: it is no timing, and changes only with llama.cpp or the text."""
    assert run.text is not None

    def make(target: Path) -> None:
        target.mkdir()
        (target / "score.json").write_text(json.dumps(_score(run, engine, model)))

    file = run.path(engine, model)
    key = [file.parent.name, run.files.reference(model, run.text).name]
    entry = run.files.entry(f"score-{model}-{file.stem}", key, make)
    return json.loads((entry / "score.json").read_text())


def _score(run: Run, engine: str, model: str) -> tuple[str, dict[str, float]]:
    assert run.text is not None
    reference = run.files.reference(model, run.text)
    with run.worker(engine, model, WINDOW) as worker:
        figures = worker.call("quality", reference)
        return worker.description, figures | {"weight_bytes": worker.call("weight_bytes")}
