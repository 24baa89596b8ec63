"""From a translated graph to the folder of a native engine."""

from dataclasses import asdict, replace

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError
from modelkiln.engine.folders import BASE, engine_folder
from modelkiln.engine.lowering.buffers import Buffers
from modelkiln.engine.lowering.emit import emit
from modelkiln.engine.lowering.fusion import fuse
from modelkiln.engine.lowering.program import Program
from modelkiln.engine.packing import WeightFile
from modelkiln.engine.parts import Parts
from modelkiln.engine.plan import PLAN, WEIGHTS, Plan
from modelkiln.engine.request import NATIVE, Request

_FLOATS = ("fp32", "fp16", "bf16")


def write_native(parts: Parts, program: Program, request: Request) -> None:
    copied, image = parts.companions()
    limits = request.limits(program.positions, image)
    quantized = set_activations(program, request.activations)
    kv_dtype = request.kv_dtype or ("fp16" if quantized else "fp32")
    options = {"mode": parts.mode, "backend": NATIVE, "kv_dtype": kv_dtype}
    options |= {"activations": request.activations, **asdict(limits)}
    if parts.vision_mode is not None:
        options["vision_mode"] = parts.vision_mode
    fuse(program)
    if request.eagle_base:
        from modelkiln.engine.eagle.building import prepare_base

        options |= {BASE: True} | prepare_base(program, request)
    buffers = Buffers(program)

    with (
        engine_folder(request) as staged,
        progress.stage("Building the engine", len(program.steps)) as advance,
    ):
        ops = []
        with (staged.path / WEIGHTS).open("xb") as file:
            for op in emit(program, buffers, WeightFile(file), limits.max_kv_cache_capacity):
                ops.append(op)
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
        staged.source, staged.options = parts.source, options


def set_activations(program: Program, activations: str) -> bool:
    """Returns whether any linear is quantized."""
    linears = (step for step in program.steps if step.op.kind == "linear")
    quantized = [step for step in linears if step.matrices[0].storage not in _FLOATS]
    if activations == "int8" and not quantized:
        raise InputError("int8 activations need quantized weights. Quantize the bundle first.")
    for step in quantized if activations != "auto" else ():
        step.op = replace(step.op, int8_input=activations == "int8")
    return bool(quantized)
