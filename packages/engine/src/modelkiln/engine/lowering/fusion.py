"""Passes that fold neighbouring steps into linears, so that a layer needs few barriers."""

from collections import defaultdict
from dataclasses import replace

from modelkiln.engine.lowering.program import Program, Step, Value
from modelkiln.engine.plan import Op


def fuse(program: Program) -> None:
    for rewrite in (_silus, _maps, _gates, _residuals, _siblings, _norms):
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
    return step.a, step.matrices[0].storage, step.matrices[0].blocks, step.op.int8_input


def _unscaled(op: Op) -> bool:
    return op.scale == 1 and not op.cap


def _bare(op: Op) -> bool:
    """Whether a linear or a map does nothing after its bias."""
    return _unscaled(op) and op.activation == "identity" and not op.gated


def _absorb(step: Step, maker: Step) -> None:
    """`step` does what `maker` did, in its own place and to its own output."""
    op = _standing_for(maker.op, maker, step)
    vars(step).update(vars(maker) | {"out": step.out, "op": op})


def _standing_for(op: Op, *steps: Step) -> Op:
    """`op` with the node names of all `steps`."""
    return replace(op, nodes=tuple(dict.fromkeys(name for s in steps for name in s.op.nodes)))


def _join(into: Step, linears: list[Step], gated: bool = False) -> None:
    modules = tuple(module for step in linears for module in step.op.modules)
    rows = tuple(edge for step in linears for edge in step.op.module_rows)
    op = replace(linears[0].op, modules=modules, module_rows=rows, gated=gated)
    into.op = _standing_for(op, *linears, into)
    into.a, into.b = linears[0].a, None
    into.matrices = tuple(matrix for step in linears for matrix in step.matrices)
    into.biases = tuple(bias for step in linears for bias in step.biases)


def _silus(index: _Index) -> set[Step]:
    """x * sigmoid(x)."""
    dropped: set[Step] = set()
    for step in index.steps:
        for plain, squashed in _either_way(step) if step.op.kind == "multiply" else ():
            sigmoid = index.maker(squashed, "sigmoid")
            if sigmoid and sigmoid.a is plain:
                step.op = _standing_for(Op("map", activation="silu"), sigmoid, step)
                step.a, step.b = plain, None
                dropped.add(sigmoid)
                break
    return dropped


def _maps(index: _Index) -> set[Step]:
    """An activation, a scale and a soft cap, in that order, end the linear or map before them."""
    dropped: set[Step] = set()
    for step in index.steps:
        if step.op.kind != "map":
            continue
        maker = index.maker(step.a, "linear") or index.maker(step.a, "map")
        if maker and (both := _composed(maker.op, step.op)):
            _absorb(step, maker)
            step.op = _standing_for(both, step)
            dropped.add(maker)
    return dropped


def _composed(first: Op, then: Op) -> Op | None:
    """`then` is a map that does one thing, as the rules emit them."""
    if then.activation != "identity":
        return replace(first, activation=then.activation) if _bare(first) else None
    if then.cap:
        return None if first.cap else replace(first, cap=then.cap)
    # Two factors are not multiplied together, which would round differently.
    if first.cap:
        return replace(first, cap=then.scale) if first.cap == 1 and then.scale else None
    return replace(first, scale=then.scale) if first.scale == 1 else None


def _gates(index: _Index) -> set[Step]:
    """activation(gate) * up, where both are linears of one input."""
    dropped: set[Step] = set()
    for step in index.steps:
        for left, right in _either_way(step) if step.op.kind == "multiply" else ():
            gate, up = index.maker(left, "linear"), index.maker(right, "linear")
            if not gate or not up or _arithmetic(gate) != _arithmetic(up) or not _bare(up.op):
                continue
            if gate.op.activation != "identity" and _unscaled(gate.op) and not gate.op.gated:
                _join(step, [gate, up], gated=True)
                dropped |= {gate, up}
                break
    return dropped


def _residuals(index: _Index) -> set[Step]:
    dropped: set[Step] = set()
    for step in index.steps:
        for residual, update in _either_way(step) if step.op.kind == "add" else ():
            maker = index.maker(update, "linear") or index.maker(update, "norm")
            if maker and maker.b is None:
                _absorb(step, maker)
                step.b = residual
                dropped.add(maker)
                break
    return dropped


def _siblings(index: _Index) -> set[Step]:
    """Linears of one input, such as Q, K and V, become one with their outputs side by side."""
    families: defaultdict[object, list[Step]] = defaultdict(list)
    for step in index.steps:
        plain = step.op.kind == "linear" and _bare(step.op) and step.b is None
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
        if step.op.kind != "norm" or step.b is not None or index.shown(step.out):
            continue
        assert step.norm is not None and step.out is not None
        readers = index.readers[step.out]
        if step.norm.size == step.out.width and all(
            reader.op.kind == "linear" and reader.b is not step.out for reader in readers
        ):
            for reader in readers:
                reader.a, reader.norm, reader.shift = step.a, step.norm, step.shift
                reader.op = _standing_for(replace(reader.op, epsilon=step.op.epsilon), step, reader)
            dropped.add(step)
    return dropped
