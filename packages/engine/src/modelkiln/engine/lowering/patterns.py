"""Patterns of nodes, and matching a value against one. What a pattern leaves open, it names."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_weights import find_weight
from modelkiln.engine.lowering.operands import Refusal, scalar_of

Found = dict[str, Any]

_COMMUTATIVE = ("Add", "And", "Mul")


class Mismatch(Refusal):
    """`progress` counts the patterns that did match, to tell which alternative was meant."""

    def __init__(self, reason: str, node: ir.Node | None = None) -> None:
        super().__init__(reason, node)
        self.progress = 0


class Pattern(ABC):
    @abstractmethod
    def match(self, value: ir.Value | None, found: Found) -> Found:
        """`found` with what this pattern names. Raises Mismatch."""

    def find(self, value: ir.Value | None) -> Found | None:
        try:
            return self.match(value, {})
        except Mismatch:
            return None


def _named(found: Found, name: str | None, thing: object) -> Found:
    """A name that is used twice stands for one thing."""
    if name is None:
        return found
    if found.get(name, thing) != thing:
        raise Mismatch(f"it disagrees with another node on the {name}")
    return found | {name: thing}


@dataclass(frozen=True)
class Anything(Pattern):
    name: str | None = None

    def match(self, value: ir.Value | None, found: Found) -> Found:
        if value is None:
            raise Mismatch("it lacks an input")
        return _named(found, self.name, value)


@dataclass(frozen=True)
class Input(Pattern):
    name: str

    def match(self, value: ir.Value | None, found: Found) -> Found:
        if value is None or not value.is_graph_input() or value.name != self.name:
            raise Mismatch(f"it does not read the input {self.name}")
        return found


@dataclass(frozen=True)
class Number(Pattern):
    """A stored scalar: that number, or any under that name."""

    wanted: float | str

    def match(self, value: ir.Value | None, found: Found) -> Found:
        number = scalar_of(value)
        if isinstance(self.wanted, str) and number is not None:
            return _named(found, self.wanted, number)
        if number != self.wanted:
            raise Mismatch(f"it does not take a stored {self.wanted}")
        return found


class Integers(Pattern):
    """A stored list, such as a shape. A name stands for a positive number."""

    def __init__(self, *wanted: int | str) -> None:
        self._wanted = wanted

    def match(self, value: ir.Value | None, found: Found) -> Found:
        weight, wanted = find_weight(value), self._wanted
        given = weight.read().tolist() if weight and weight.shape == (len(wanted),) else None
        pairs = list(zip(wanted, given or (), strict=False))
        if not pairs or not all(n > 0 if isinstance(want, str) else n == want for want, n in pairs):
            raise Mismatch(f"it does not take the stored list [{', '.join(map(str, wanted))}]")
        for want, number in pairs:
            found = _named(found, want if isinstance(want, str) else None, number)
        return found


class Node(Pattern):
    """An ai.onnx node with just these inputs. `attributes` are what its own must amount to."""

    def __init__(
        self, op_type: str, *inputs: Pattern, output: int = 0, **attributes: object
    ) -> None:
        self._op_type, self._output, self._attributes = op_type, output, attributes
        self._orders = [inputs, inputs[::-1]] if op_type in _COMMUTATIVE else [inputs]

    def match(self, value: ir.Value | None, found: Found) -> Found:
        node = None if value is None else value.producer()
        if value is None or node is None or (node.domain, node.op_type) != ("", self._op_type):
            raise Mismatch(f"{self._op_type} was expected here", node)
        failures = []
        for inputs in self._orders:
            matched, progress = found, 1
            try:
                self._check(node, value.index(), len(inputs))
                for pattern, given in zip(inputs, node.inputs, strict=True):
                    matched, progress = pattern.match(given, matched), progress + 1
                return matched
            except Mismatch as mismatch:
                mismatch.node = mismatch.node or node
                mismatch.progress += progress
                failures.append(mismatch)
        raise max(failures, key=lambda mismatch: mismatch.progress)

    def _check(self, node: ir.Node, output: int | None, inputs: int) -> None:
        if output != self._output or len(node.inputs) != inputs:
            raise Mismatch(f"output {self._output} of a node with {inputs} inputs was expected")
        defaults = _DEFAULTS.get(node.op_type, {})
        given = defaults | {name: attribute.value for name, attribute in node.attributes.items()}
        wanted = defaults | self._attributes
        for name in sorted(given.keys() | wanted.keys()):
            if not np.array_equal(given.get(name), wanted.get(name)):  # type: ignore[arg-type]
                raise Mismatch(f"{name}={given.get(name)!r} is not supported")


_DEFAULTS: dict[str, dict[str, object]] = {
    "Cast": {"saturate": 1},
    "CumSum": {"exclusive": 0, "reverse": 0},
    "Gather": {"axis": 0},
    "GatherElements": {"axis": 0},
    "ReduceMax": {"keepdims": 1, "noop_with_empty_axes": 0},
    "ReduceMean": {"keepdims": 1, "noop_with_empty_axes": 0},
    "Reshape": {"allowzero": 0},
    "Shape": {"start": 0},
    "Softmax": {"axis": -1},
}


class Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self._choices = choices

    def match(self, value: ir.Value | None, found: Found) -> Found:
        failures = []
        for choice in self._choices:
            try:
                return choice.match(value, found)
            except Mismatch as mismatch:
                failures.append(mismatch)
        raise max(failures, key=lambda mismatch: mismatch.progress)


@dataclass(frozen=True)
class Named(Pattern):
    """Names the value that `pattern` matches."""

    name: str
    pattern: Pattern

    def match(self, value: ir.Value | None, found: Found) -> Found:
        return _named(self.pattern.match(value, found), self.name, value)


def reshaped(pattern: Pattern, shape: Pattern) -> Pattern:
    """To a computed shape, whose zeros may or may not be taken as they are."""
    return Either(*(Node("Reshape", pattern, shape, allowzero=n) for n in (0, 1)))
