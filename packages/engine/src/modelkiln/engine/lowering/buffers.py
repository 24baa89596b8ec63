"""Giving each value a buffer. Buffers are used again, so a step's activations stay in cache."""

from collections import defaultdict

from modelkiln.engine.lowering.program import Program, Value
from modelkiln.engine.plan import View


class Buffers:
    def __init__(self, program: Program) -> None:
        self.widths: list[int] = []
        self._homes: dict[Value, int] = {}
        last_reader = {
            value.whole or value: step for step in program.steps for value in step.inputs
        }
        free: defaultdict[int, list[int]] = defaultdict(list)
        for step in program.steps:
            if step.out is not None:
                if not free[step.out.width]:
                    free[step.out.width].append(len(self.widths))
                    self.widths.append(step.out.width)
                self._homes[step.out] = free[step.out.width].pop()
            for value in dict.fromkeys(value.whole or value for value in step.inputs):
                if last_reader[value] is step and value is not program.logits:
                    free[value.width].append(self._homes[value])

    def view(self, value: Value) -> View:
        return View(self._homes[value.whole or value], value.offset, value.width)
