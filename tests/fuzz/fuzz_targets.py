"""Each parser of ours, with a file to damage. The property tests and the fuzzer share the table."""

import io
import os
import shutil
import tarfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import fuzz_edits as edits
import fuzz_samples as samples
import onnx_ir as ir
import safetensors

from modelkiln.cli.recipes.schema import Recipe
from modelkiln.contract import ModelkilnError
from modelkiln.contract.manifest import MANIFEST
from modelkiln.contract.onnx_feeds import read_inputs
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.onnx_tensors import all_tensors, read_tensor
from modelkiln.contract.payloads import read_payloads
from modelkiln.contract.toml_document import Document
from modelkiln.contract.variants import check_whole
from modelkiln.engine import Engine, build
from modelkiln.engine.batch_file import read_batch
from modelkiln.engine.inspection import inspect_command
from modelkiln.engine.lora import FOLDS
from modelkiln.engine.structured.calls import CallReader, Trigger
from modelkiln.engine.text.call_formats import FORMATS
from modelkiln.export import export
from modelkiln.export.pickle_file import read_pickle
from modelkiln.export.safetensors_file import read_header
from modelkiln.nativebuild import editions
from modelkiln.nativebuild.packing.elf import read_library
from modelkiln.quantize import quantize


@dataclass(frozen=True)
class Target:
    file: str  # in the folder that `write` fills
    write: Callable[[Path], object]
    read: Callable[[Path], object]  # given that file
    edit: Callable = edits.of_bytes
    # An error must hold one of these, by default the name. If two files disagree, either will do.
    names: tuple[str, ...] = ()


def run_engine(path):
    folder = path.parents[1]
    if path.parent.name == "engine" and path.name != MANIFEST:
        samples.vouch_for(path.name, folder)
    with suppress(ModelkilnError), mock.patch("sys.stdout", io.StringIO()):
        inspect_command(folder / "engine")
    # What loads may be another sound engine, which has its own reasons to refuse a request.
    with Engine.load(folder / "engine", threads=1) as engine, suppress(ModelkilnError):
        engine.generate([1, 2], max_tokens=2)
        engine.load_adapter("own", folder / "adapter")
        engine.logits([1], adapter="own")


def run_adapter(path):
    with Engine.load(path.parents[1] / "engine", threads=1) as engine:
        engine.load_adapter("own", path.parent)
        with suppress(ModelkilnError):
            engine.logits([1], adapter="own")


def _output(bundle):
    shutil.rmtree(bundle.with_name("output"), ignore_errors=True)
    return bundle.with_name("output")


def export_checkpoint(path):
    export(path.parent, _output(path.parent))


def quantize_graph(path):
    """The content picks the mode, so that a failure's file gives it again."""
    modes = ["q4", "q8", "q4f16", "bnb4"]  # one for each way of rewriting
    mode = modes[zlib.crc32(path.read_bytes()) % len(modes)]
    quantize(path.parents[1], _output(path.parents[1]), mode, threads=1)


def build_engine(path):
    folder = _output(path.parents[1])
    build(path.parents[1], folder, backend="native", **samples.LIMITS)
    Engine.load(folder, threads=1).close()


def read_graph(path):
    """Our skimming reader finds the tensors that the protobuf library does."""

    def values(model):
        arrays = (read_tensor(t) for t in all_tensors(model) if t.dtype != ir.DataType.STRING)
        return [(array.dtype, array.shape, array.tobytes()) for array in arrays]

    skimmed = values(load_model(path, skim=True))
    assert skimmed == values(load_model(path))


def read_safetensors(path):
    """Our reader finds the bytes that the format's own library does."""
    data = path.read_bytes()
    ours = {name: data[t.offset :][: t.nbytes] for name, t in read_header(path).items()}
    with suppress(safetensors.SafetensorError):  # it also checks types that we never read
        assert ours == {name: entry["data"] for name, entry in safetensors.deserialize(data)}


def read_checkpoint(path):
    for tensor in read_pickle(path).values():
        assert 0 in tensor.shape or 0 <= tensor.offset <= path.stat().st_size - tensor.nbytes


def unpack(path):
    folder = path.parent if path.suffix == ".tar" else path.parents[1]
    if path.suffix == ".tar":
        samples.repack(folder)
    shutil.rmtree(folder / "cache", ignore_errors=True)
    with mock.patch.dict(os.environ, MODELKILN_CACHE=str(folder / "cache")):
        for payload in read_payloads(folder / "dist"):
            payload.unpack()


def of_tar(data, random):
    """With each header's checksum put right."""
    data = bytearray(edits.of_bytes(data[:4096], random) + data[4096:])
    for at in range(0, len(data) - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + tarfile.BLOCKSIZE])
    return bytes(data)


def read_elf(path):
    with suppress(OSError):
        check_whole(path)
    for offset, data in read_library(path).edits.items():
        assert 0 <= offset <= path.stat().st_size - len(data)


def read_calls(path):
    """The calls are the same however the answer is cut into pieces."""

    def calls(form, pieces):
        reader = CallReader(form, Trigger(form, ["fire"], after_text=True))
        for index, piece in enumerate(pieces, 1):
            reader.push(piece, last=index == len(pieces))
        return [(call.name, call.arguments) for call in reader.take()]

    text = path.read_bytes().decode(errors="replace")
    for _, form in FORMATS:
        assert calls(form, [text]) == calls(form, [text[i : i + 3] for i in range(0, len(text), 3)])


def _of_engine(name, write=samples.adapted_engine):
    # A provider that is not installed here may be, where the engine was built.
    return Target(f"engine/{name}", write, run_engine, edits.of_json, ("/engine", "provider"))


def _of_adapter(name, edit):
    return Target(f"adapter/{name}", samples.adapted_engine, run_adapter, edit, ("/adapter",))


def _of_checkpoint(name):
    file = f"checkpoint/{name}"
    return Target(file, samples.checkpoint, export_checkpoint, edits.of_json, (name, "/checkpoint"))


TARGETS = {
    "manifest": _of_engine(MANIFEST),
    "manifest-onnxruntime": _of_engine(MANIFEST, partial(samples.engine, backend="onnxruntime")),
    "plan": _of_engine("plan.json"),
    "folds": _of_engine(FOLDS),
    "adapter-config": _of_adapter("adapter_config.json", edits.of_json),
    "adapter-tensors": _of_adapter("adapter_model.safetensors", edits.of_safetensors),
    "onnx": Target("model.onnx", samples.graph, read_graph, edits.of_onnx),
    "lowering": Target("bundle/onnx/model.onnx", samples.bundle, build_engine, edits.of_onnx),
    "quantizing": Target(
        "bundle/onnx/model.onnx",
        partial(samples.bundle, storage="fp32"),
        quantize_graph,
        edits.of_onnx,
    ),
    "checkpoint-config": _of_checkpoint("config.json"),
    "shard-index": _of_checkpoint(samples.INDEX),
    "safetensors": Target(
        "model.safetensors", samples.safetensors, read_safetensors, edits.of_safetensors
    ),
    "pickle": Target("pytorch_model.bin", partial(samples.pickled, zipped=False), read_checkpoint),
    "pickle-zip": Target(
        "pytorch_model.bin", partial(samples.pickled, zipped=True), read_checkpoint
    ),
    "npz": Target("inputs.npz", samples.npz, read_inputs),
    "payload-list": Target(f"dist/{MANIFEST}", samples.payloads, unpack, edits.of_json, ("/dist",)),
    "payload-archive": Target("members.tar", samples.payloads, unpack, of_tar, (samples.ARCHIVE,)),
    "elf": Target("lib.so", samples.library, read_elf),
    "build-toml": Target(
        "build.toml",
        samples.copy_of("examples/kernels/build.toml"),
        lambda path: editions.read(Document.read(path)),
        edits.of_toml,
    ),
    "recipe": Target(
        "smolvlm.toml",
        samples.copy_of("examples/recipes/smolvlm.toml"),
        lambda path: Document.read(path).parse(Recipe),
        edits.of_toml,
    ),
    "batch": Target("requests.jsonl", samples.batch, read_batch, edits.of_json_lines),
    "tool-calls": Target("answer.txt", samples.tool_calls, read_calls),
}
