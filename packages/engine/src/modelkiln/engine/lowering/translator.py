"""The state of a translation: the steps so far, and what each graph value has become."""

from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.engine.lowering.operands import Refusal, require
from modelkiln.engine.lowering.program import Step, Value


@dataclass(frozen=True)
class Activation:
    """A value seen as [batch, tokens * width / group, group], as a norm over heads sees it."""

    value: Value
    split: int | None = None

    @property
    def group(self) -> int:
        return self.split or self.value.width


class Translator:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.known: dict[ir.Value, Activation] = {}
        self.linears: dict[Value, Step] = {}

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

    def emit(self, step: Step, width: int) -> Value:
        step.out = Value(width)
        self.steps.append(step)
        if step.op.kind == "linear":
            self.linears[step.out] = step
        return step.out

    def bind(self, node: ir.Node, value: Value, group: int | None = None, output: int = 0) -> None:
        if output < len(node.outputs):
            self.known[node.outputs[output]] = Activation(value, group or value.width)
