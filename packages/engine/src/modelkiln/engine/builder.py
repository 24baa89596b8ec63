"""Building an engine folder from a bundle."""

import os
import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.contract import progress
from modelkiln.contract.bundle import COMPANION_FILES
from modelkiln.contract.errors import InputError, LimitError
from modelkiln.contract.manifest import Manifest, hash_file
from modelkiln.engine.parts import Parts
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
    vision_mode: str | None = None,
) -> Path:
    """Lower the bundle's graph, pack its weights, and return the engine's folder.

    `max_input_len` is 1,024 and `max_kv_cache_capacity` 4,096, unless the model takes fewer.
    `kv_dtype` is fp16 for a quantized graph, and otherwise fp32. `activations` of quantized
    linears are "int8" or "float"; "auto" is what the graph asks for.

    A vision-language model's two limits also have room for its largest image. `vision_mode`
    chooses among the bundle's vision encoders, and is by default the decoder's mode.
    """
    # These bring NumPy and onnx, which a process that only runs engines never needs.
    from modelkiln.contract.output import staged_folder
    from modelkiln.engine.lowering.buffers import Buffers
    from modelkiln.engine.lowering.emit import emit
    from modelkiln.engine.lowering.fusion import fuse
    from modelkiln.engine.packing import WeightFile
    from modelkiln.engine.vision import encoder
    from modelkiln.engine.vision.processor import Processor

    _check_choice("backend", backend, ("auto", "native"))
    _check_choice("activations", activations, ("auto", "int8", "float"))
    if kv_dtype is not None:
        _check_choice("kv_dtype", kv_dtype, KV_BYTES)
    parts = Parts.choose(Path(onnx_dir), mode, vision_mode)
    bundle, mode = parts.bundle, parts.mode
    parts.check_unchanged()
    program = parts.program()
    tokenizer = check_text_files(bundle.path)
    copied = {name: bundle.path / name for name in COMPANION_FILES}
    image = 0
    if parts.vision is not None:
        image = Processor(bundle.path, tokenizer).tiling.most_tokens
        copied |= {f"{encoder.FOLDER}/{name}": path for name, path in parts.vision_files().items()}
    if tokenizer is None:
        progress.note(f"{bundle.path} has no tokenizer.json, so the engine takes token ids only.")
    limits = _limits(program.positions, image, max_input_len, max_kv_cache_capacity, max_batch_size)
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
        widths, logits = tuple(buffers.widths), buffers.view(program.logits)
        plan = Plan(mode, limits, kv_dtype, widths, logits, tuple(ops), program.long_rope_after)
        plan.write(folder / PLAN)
        for name, path in copied.items():
            if path.is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
        options = {"mode": mode, "backend": "native", "kv_dtype": kv_dtype}
        options |= {"activations": activations, **asdict(limits)}
        if parts.vision_mode is not None:
            options["vision_mode"] = parts.vision_mode
        Manifest.write(folder, "engine", source=_source(parts), options=options)
    return Path(engine_dir)


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def _source(parts: Parts) -> dict[str, object]:
    if (made_from := parts.bundle.manifest) is None:
        return {"graph": hash_file(parts.decoder)}
    return {"bundle": made_from.digest} | ({"origin": made_from.source} if made_from.source else {})


def _limits(
    positions: int | None, image: int, input_len: int | None, capacity: int | None, batch: int
) -> Limits:
    """`image` is the most tokens that one image takes."""
    for name, value in (("max_input_len", input_len), ("max_kv_cache_capacity", capacity)):
        if value is None:
            continue
        check_limit(name, value)
        if positions is not None and value > positions:
            raise LimitError(f"{name} is {value:,}, but the model has {positions:,} positions.")
    usual = _DEFAULT_CAPACITY + image
    capacity = capacity or min(usual, positions or usual)
    return Limits(input_len or min(_DEFAULT_INPUT_LEN + image, capacity), capacity, batch)


def _set_activations(program: "Program", activations: str) -> bool:
    """Returns whether any linear is quantized."""
    linears = (step for step in program.steps if step.op.kind == "linear")
    quantized = [step for step in linears if step.matrices[0].storage in ("q4", "q8")]
    if activations == "int8" and not quantized:
        raise InputError("int8 activations need quantized weights. Quantize the bundle first.")
    for step in quantized if activations != "auto" else ():
        step.op = replace(step.op, int8_input=activations == "int8")
    return bool(quantized)
