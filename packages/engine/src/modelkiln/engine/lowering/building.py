"""From a translated graph to the folder of a native engine."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.engine.configs import context_length, model_config
from modelkiln.engine.descriptions import describe
from modelkiln.engine.eagle.pairing import check_limits, layer_starts
from modelkiln.engine.folders import BASE, engine_folder, other_role
from modelkiln.engine.footprint import STATE_BYTES, Needs, check_fits, choose_limits, slot_bytes
from modelkiln.engine.limits import Limits
from modelkiln.engine.lowering.buffers import Buffers
from modelkiln.engine.lowering.emit import emit
from modelkiln.engine.lowering.fusion import fuse
from modelkiln.engine.lowering.program import Program
from modelkiln.engine.packing import WeightFile
from modelkiln.engine.parts import Parts
from modelkiln.engine.plan import PLAN, WEIGHTS, Plan, Tensor
from modelkiln.engine.request import NATIVE, Request

_FLOATS = ("fp32", "fp16", "bf16")


def write_native(parts: Parts, program: Program, request: Request) -> None:
    copied, image = parts.companions()
    quantized = set_activations(program, request.activations)
    kv_dtype = request.kv_dtype or ("fp16" if quantized else "fp32")
    options: dict[str, object] = {"mode": parts.mode, "backend": NATIVE, "kv_dtype": kv_dtype}
    options |= {"activations": request.activations}
    options |= {"profiling_detailed": request.profiling_detailed}
    if request.whole_context:  # so a device with less memory may cut the context again
        options["whole_context"] = True
    if parts.vision_mode is not None:
        options["vision_mode"] = parts.vision_mode
    unfused = len(program.steps)
    fuse(program)
    progress.debug(f"Fused {unfused:,} steps into {len(program.steps):,} operations")
    if request.eagle_base:
        _check_tappable(program, request)
        options[BASE] = True
    buffers = Buffers(program)
    needs = _needs(program, buffers, kv_dtype, request.eagle_base)
    if parts.vision is not None:
        needs = replace(needs, weights=needs.weights + _bytes(parts.vision_files().values()))
    positions = _positions(parts, program, request)
    if draft := other_role(request):
        check_limits(request.limits(positions, image), draft.plan.limits)
        needs += draft.needs
    limits = choose_limits(request, needs, positions, image)

    with (
        engine_folder(request) as staged,
        progress.stage("Building the engine", len(program.steps)) as advance,
    ):
        ops = []
        with (staged.path / WEIGHTS).open("xb") as file:
            for op in emit(program, buffers, WeightFile(file), limits.max_kv_cache_capacity):
                ops.append(op)
                progress.debug(f"{len(ops) - 1:4} {describe(op)}")
                advance(1)
        widths, logits = tuple(buffers.widths), buffers.view(program.logits)
        plan = Plan(
            parts.mode, limits, kv_dtype, widths, logits, tuple(ops), program.long_rope_after
        )
        plan.write(staged.path / PLAN)
        staged.copy(copied)
        if limits.max_lora_rank:
            from modelkiln.engine.lora.building import write_lora_files

            write_lora_files(staged.path, parts.metadata(), plan)
        staged.source, staged.options = parts.source, options | asdict(limits)
        staged.config = model_config(parts.bundle.path)


def draft_limits(request: Request, program: Program, buffers: Buffers, kv_dtype: str) -> Limits:
    """If this machine can hold the draft beside any base, within whose limits it then runs."""
    needs = _needs(program, buffers, kv_dtype, eagle_base=False)
    if (base := other_role(request)) is None:
        return choose_limits(request, needs, program.positions, 0)
    limits = request.limits(program.positions)
    check_limits(base.plan.limits, limits)
    check_fits(needs + base.needs, base.plan.limits)
    return limits


def _check_tappable(program: Program, request: Request) -> None:
    """The taps go in when an engine loads, since the draft chooses them and may come later."""
    makers = {step.out: step for step in program.steps}
    starts = layer_starts([step.op for step in program.steps])
    for layer, start in enumerate(starts):
        maker = makers.get(program.steps[start].a) if start >= 0 else None
        if maker is None or (maker.op.kind == "norm" and maker.b is None):
            raise UnsupportedError(
                f"The input of layer {layer} of {request.onnx_dir} cannot be tapped, so it cannot "
                "be an EAGLE base. Make the bundle with `modelkiln export`."
            )


def _positions(parts: Parts, program: Program, request: Request) -> int | None:
    """The graph's tables bound any limit. A chosen one also keeps to the config's."""
    stated = context_length(parts.bundle.path) if request.whole_context else None
    return min(filter(None, (program.positions, stated)), default=None)


def _needs(program: Program, buffers: Buffers, kv_dtype: str, eagle_base: bool) -> Needs:
    """Before any weight is read. Norms, biases and padding are too small to count."""
    steps = program.steps
    matrices = {matrix for step in steps for matrix in step.matrices}
    weights = sum(Tensor(0, m.storage, m.rows, m.columns, m.blocks).nbytes for m in matrices)
    layers = [(s.b.width, s.op.head_size) for s in steps if s.op.kind == "attention" and s.b]
    hidden = next((step.out.width for step in steps if step.op.kind == "embed" and step.out), 0)
    pairs = sum(table.pairs for table in {table for step in steps for table in step.tables})
    slot = slot_bytes(layers, kv_dtype) + eagle_base * STATE_BYTES * hidden
    return Needs(weights, slot, row=4 * sum(buffers.widths), position=4 * pairs)


def _bytes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def set_activations(program: Program, activations: str) -> bool:
    """Returns whether any linear is quantized."""
    linears = (step for step in program.steps if step.op.kind == "linear")
    quantized = [step for step in linears if step.matrices[0].storage not in _FLOATS]
    if activations == "int8" and not quantized:
        raise InputError("int8 activations need quantized weights. Quantize the bundle first.")
    for step in quantized if activations != "auto" else ():
        step.op = replace(step.op, int8_input=activations == "int8")
    return bool(quantized)
