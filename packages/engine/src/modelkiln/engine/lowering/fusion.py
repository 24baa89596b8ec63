"""Passes that fold neighbouring steps into linears, so that a layer needs few barriers."""

from collections import defaultdict
from dataclasses import replace

from modelkiln.engine.lowering.program import Program, Step, Value
from modelkiln.engine.plan import Op


def fuse(program: Program) -> None:
    for rewrite in (_gates, _residuals, _siblings, _norms):
        dropped = rewrite(_Index(program))
        program.steps = [step for step in program.steps if step not in dropped]
    # From the last attention on, no row affects another, so unwanted rows can go.
    last = max((i for i, s in enumerate(program.steps) if s.op.kind == "attention"), default=-1)
    program.steps.insert(last + 1, Step(Op("select")))


class _Index:
    def __init__(self, program: Program) -> None:
        self.steps, self.logits = program.steps, program.logits
        self._makers = {step.out: step for step in program.steps}
        self.readers: defaultdict[Value | None, list[Step]] = defaultdict(list)
        for step in program.steps:
            for value in step.inputs:
                self.readers[value].append(step)

    def maker(self, value: Value | None, kind: str, reads: int = 1) -> Step | None:
        """The step that makes `value`, if it is of `kind` and the value is read `reads` times."""
        step = self._makers.get(value)
        private = len(self.readers[value]) == reads and not self.shown(value)
        return step if step and step.op.kind == kind and private else None

    def shown(self, value: Value | None) -> bool:
        """Whether `value` is read from outside the plan, and so must stay some operation's out."""
        return value is self.logits or bool(value and value.layer)


def _either_way(step: Step) -> list[tuple[Value | None, Value | None]]:
    return [(step.a, step.b), (step.b, step.a)]


def _arithmetic(step: Step) -> tuple[object, ...]:
    """Linears can be one if this is equal."""
    return step.a, step.matrices[0].storage, step.op.int8_input


def _join(into: Step, linears: list[Step], gated: bool = False) -> None:
    modules = tuple(module for step in linears for module in step.op.modules)
    into.op = replace(linears[0].op, modules=modules, gated=gated)
    into.a, into.b = linears[0].a, None
    into.matrices = tuple(matrix for step in linears for matrix in step.matrices)
    into.biases = tuple(bias for step in linears for bias in step.biases)


def _gates(index: _Index) -> set[Step]:
    """gate * sigmoid(gate) * up, where both are linears of one input."""
    dropped: set[Step] = set()
    for step in index.steps:
        for left, right in _either_way(step) if step.op.kind == "multiply" else ():
            silu, up = index.maker(left, "multiply"), index.maker(right, "linear")
            if not silu or not up or up.op.gated:
                continue
            for plain, squashed in _either_way(silu):
                gate, sigmoid = index.maker(plain, "linear", 2), index.maker(squashed, "sigmoid")
                if not gate or not sigmoid or sigmoid.a is not plain or gate.op.gated:
                    continue
                if _arithmetic(gate) == _arithmetic(up):
                    _join(step, [gate, up], gated=True)
                    step.op = replace(step.op, activation="silu")
                    dropped |= {gate, up, sigmoid, silu}
    return dropped


def _residuals(index: _Index) -> set[Step]:
    dropped: set[Step] = set()
    for step in index.steps:
        for residual, update in _either_way(step) if step.op.kind == "add" else ():
            linear = index.maker(update, "linear")
            if linear and linear.b is None:
                _join(step, [linear], linear.op.gated)
                step.b = residual
                dropped.add(linear)
                break
    return dropped


def _siblings(index: _Index) -> set[Step]:
    """Linears of one input, such as Q, K and V, become one with their outputs side by side."""
    families: defaultdict[object, list[Step]] = defaultdict(list)
    for step in index.steps:
        plain = step.op.kind == "linear" and not step.op.gated and step.b is None
        if plain and not index.shown(step.out):
            families[_arithmetic(step)].append(step)
    dropped: set[Step] = set()
    for first, *others in families.values():
        if not others:
            continue
        whole = Value(0)
        for step in (first, *others):
            assert step.out is not None
            step.out.whole, step.out.offset = whole, whole.width
            whole.width += step.out.width
        _join(first, [first, *others])
        first.out = whole
        dropped.update(others)
    return dropped


def _norms(index: _Index) -> set[Step]:
    """A norm that only linears read is applied as they take their input."""
    dropped: set[Step] = set()
    for step in index.steps:
        if step.op.kind != "norm" or index.shown(step.out):
            continue
        assert step.norm is not None and step.out is not None
        readers = index.readers[step.out]
        if step.norm.size == step.out.width and all(
            reader.op.kind == "linear" and reader.b is not step.out for reader in readers
        ):
            for reader in readers:
                reader.a, reader.norm = step.a, step.norm
                reader.op = replace(reader.op, epsilon=step.op.epsilon)
            dropped.add(step)
    return dropped
