"""The state of a translation: the steps so far, and what each graph value has become."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.engine.lowering.operands import Refusal, require
from modelkiln.engine.lowering.program import Step, Value

LARGEST = 2.0**127  # of a setting. A runner has it in float32, and may multiply it by log2(e).


@dataclass(frozen=True)
class Activation:
    """A value seen as [batch, tokens * width / group, group], as a norm over heads sees it."""

    value: Value
    split: int | None = None

    @property
    def group(self) -> int:
        return self.split or self.value.width


class Translator:
    def __init__(self, named: bool = False) -> None:
        self.steps: list[Step] = []
        self.known: dict[ir.Value, Activation] = {}
        self.makers: dict[Value, Step] = {}  # those that a later node may still be folded into
        self.results: dict[ir.Node, Value] = {}  # what each node's rule bound last
        self.long_rope_after: int | None = None  # until something reads positions
        self.node = ""  # the name of the one being translated
        self._named = named

    def activation(self, node: ir.Node, index: int) -> Activation:
        source = input_at(node, index)
        if source is None or source not in self.known:
            raise Refusal(f"its input {index} is not computed from the tokens")
        return self.known[source]

    def value(self, node: ir.Node, index: int, width: int | None = None) -> Value:
        found = self.activation(node, index)
        require(found.group == found.value.width, f"its input {index} is split into heads")
        require(
            width in (None, found.group), f"its input {index} is {found.group} wide, not {width}"
        )
        return found.value

    def read_positions(self, long_rope_after: int = 0) -> None:
        """A row has one position for the whole plan, so all its readers must count alike."""
        agreed = self.long_rope_after in (None, long_rope_after)
        require(agreed, "it switches to long rotary factors at another length than earlier nodes")
        self.long_rope_after = long_rope_after

    def emit(self, step: Step, width: int) -> Value:
        op = step.op
        require(0 <= op.epsilon <= LARGEST, f"its epsilon, {op.epsilon:g}, is out of range")
        require(abs(op.scale) <= LARGEST, f"its scale, {op.scale:g}, is out of range")
        require(abs(op.cap) <= LARGEST, f"its soft cap, {op.cap:g}, is out of range")
        step.out = Value(width)
        self.steps.append(step)
        self.makers[step.out] = step
        self.name(step)
        return step.out

    def name(self, step: Step) -> None:
        """Count the node at hand among those that `step` stands for."""
        if self._named and self.node not in step.op.nodes:
            step.op = replace(step.op, nodes=(*step.op.nodes, self.node))

    def bind(self, node: ir.Node, value: Value, group: int | None = None, output: int = 0) -> None:
        self.results[node] = value
        if output < len(node.outputs):
            self.known[node.outputs[output]] = Activation(value, group or value.width)
