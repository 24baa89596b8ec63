"""Building an engine folder from a bundle."""

import os
import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.contract import progress
from modelkiln.contract.bundle import COMPANION_FILES, Bundle
from modelkiln.contract.errors import InputError, LimitError
from modelkiln.contract.manifest import Manifest, hash_file
from modelkiln.engine.plan import KV_BYTES, PLAN, WEIGHTS, Limits, Plan, check_limit
from modelkiln.engine.text.tokenizer import check_text_files

if TYPE_CHECKING:
    from modelkiln.engine.lowering.program import Program

_DEFAULT_INPUT_LEN, _DEFAULT_CAPACITY = 1024, 4096


def build(
    onnx_dir: str | os.PathLike[str],
    engine_dir: str | os.PathLike[str],
    *,
    mode: str | None = None,
    backend: str = "auto",
    max_input_len: int | None = None,
    max_kv_cache_capacity: int | None = None,
    max_batch_size: int = 4,
    kv_dtype: str | None = None,
    activations: str = "auto",
) -> Path:
    """Lower the bundle's graph, pack its weights, and return the engine's folder.

    `max_input_len` is 1,024 and `max_kv_cache_capacity` 4,096, unless the model takes fewer.
    `kv_dtype` is fp16 for a quantized graph, and otherwise fp32. `activations` of quantized
    linears are "int8" or "float"; "auto" is what the graph asks for.
    """
    # These bring NumPy and onnx, which a process that only runs engines never needs.
    from modelkiln.contract.output import staged_folder
    from modelkiln.engine.lowering.buffers import Buffers
    from modelkiln.engine.lowering.emit import emit
    from modelkiln.engine.lowering.fusion import fuse
    from modelkiln.engine.packing import WeightFile

    _check_choice("backend", backend, ("auto", "native"))
    _check_choice("activations", activations, ("auto", "int8", "float"))
    if kv_dtype is not None:
        _check_choice("kv_dtype", kv_dtype, KV_BYTES)
    bundle = _bundle_at(Path(onnx_dir))
    graph = bundle.graph(mode)
    mode = next(name for name, path in bundle.graphs.items() if path == graph)
    program = _read_program(bundle, graph)
    if check_text_files(bundle.path) is None:
        progress.note(f"{bundle.path} has no tokenizer.json, so the engine takes token ids only.")
    limits = _limits(program.positions, max_input_len, max_kv_cache_capacity, max_batch_size)
    quantized = _set_activations(program, activations)
    kv_dtype = kv_dtype or ("fp16" if quantized else "fp32")
    fuse(program)
    buffers = Buffers(program)

    with (
        staged_folder(Path(engine_dir), "engine") as folder,
        progress.stage("Building the engine", len(program.steps)) as advance,
    ):
        ops = []
        with (folder / WEIGHTS).open("xb") as file:
            for op in emit(program, buffers, WeightFile(file), limits.max_kv_cache_capacity):
                ops.append(op)
                advance(1)
        logits = buffers.view(program.logits)
        Plan(mode, limits, kv_dtype, tuple(buffers.widths), logits, tuple(ops)).write(folder / PLAN)
        for name in COMPANION_FILES:
            if (bundle.path / name).is_file():
                shutil.copyfile(bundle.path / name, folder / name)
        made_from = bundle.manifest
        source = {"bundle": made_from.digest} if made_from else {"graph": hash_file(graph)}
        options = {"mode": mode, "backend": "native", "kv_dtype": kv_dtype}
        options |= {"activations": activations, **asdict(limits)}
        Manifest.write(folder, "engine", source=source, options=options)
    return Path(engine_dir)


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def _bundle_at(folder: Path) -> Bundle:
    """A bundle's `onnx` folder stands for the bundle, whose tokenizer lies one level up."""
    parent = folder.absolute().parent
    inner = folder.absolute().name == "onnx" and not (folder / "config.json").exists()
    return Bundle(parent if inner and (parent / "config.json").exists() else folder)


def _read_program(bundle: Bundle, graph: Path) -> "Program":
    from modelkiln.contract.onnx_files import load_model
    from modelkiln.engine.lowering.translate import translate

    if manifest := bundle.manifest:
        name = graph.relative_to(bundle.path).as_posix()
        for listed in manifest.files.keys() & {name, f"{name}_data", *COMPANION_FILES}:
            manifest.check_content(bundle.path, listed)
    return translate(load_model(graph).graph, str(graph))


def _limits(
    positions: int | None, input_len: int | None, capacity: int | None, batch: int
) -> Limits:
    for name, value in (("max_input_len", input_len), ("max_kv_cache_capacity", capacity)):
        if value is None:
            continue
        check_limit(name, value)
        if positions is not None and value > positions:
            raise LimitError(f"{name} is {value:,}, but the model has {positions:,} positions.")
    capacity = capacity or min(_DEFAULT_CAPACITY, positions or _DEFAULT_CAPACITY)
    return Limits(input_len or min(_DEFAULT_INPUT_LEN, capacity), capacity, batch)


def _set_activations(program: "Program", activations: str) -> bool:
    """Returns whether any linear is quantized."""
    linears = (step for step in program.steps if step.op.kind == "linear")
    quantized = [step for step in linears if step.matrices[0].storage in ("q4", "q8")]
    if activations == "int8" and not quantized:
        raise InputError("int8 activations need quantized weights. Quantize the bundle first.")
    for step in quantized if activations != "auto" else ():
        step.op = replace(step.op, int8_input=activations == "int8")
    return bool(quantized)
