"""The last stage of lowering: each step becomes a plan's operation, and its weights are packed."""

from collections.abc import Iterator
from dataclasses import replace

from modelkiln.engine.lowering.buffers import Buffers
from modelkiln.engine.lowering.program import Program, Step
from modelkiln.engine.packing import WeightFile
from modelkiln.engine.plan import Op


def emit(program: Program, buffers: Buffers, file: WeightFile, positions: int) -> Iterator[Op]:
    for step in program.steps:
        values = (step.out, step.a, step.b, step.c)
        out, a, b, c = (None if value is None else buffers.view(value) for value in values)
        op = _with_tensors(step, file, positions + program.long_rope_after)
        yield replace(op, layer=step.out.layer if step.out else "", out=out, a=a, b=b, c=c)


def _with_tensors(step: Step, file: WeightFile, positions: int) -> Op:
    op = step.op
    if step.norm is not None:
        op = replace(op, norm=file.floats(step.norm))
    if step.shift is not None:
        op = replace(op, shift=file.floats(step.shift))
    if step.tables:
        cos, sin = (file.table(table, positions) for table in step.tables)
        op = replace(op, weight=cos, bias=sin)
    if step.matrices:
        bias = file.biases(step.matrices, step.biases, op.gated)
        op = replace(op, bias=bias, weight=file.matrices(step.matrices, op.gated))
    return op
