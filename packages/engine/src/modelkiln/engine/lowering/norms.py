"""Rules for RMS norm and, where `centred`, LayerNorm."""

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.engine.lowering.operands import attributes, only_inputs, require, vector_at
from modelkiln.engine.lowering.program import Step
from modelkiln.engine.lowering.translator import Translator
from modelkiln.engine.plan import Op


def norm(state: Translator, node: ir.Node, centred: bool) -> None:
    settings = attributes(node, {"epsilon": 1e-5, "axis": -1}, {"stash_type": 1})
    require(settings["axis"] in (-1, 2), "it does not normalise the last axis alone")
    found = state.activation(node, 0)
    step = _norm_step(node, 1, found.group, settings["epsilon"], centred)
    step.a = found.value
    state.bind(node, state.emit(step, found.value.width), found.group)


def add_and_norm(state: Translator, node: ir.Node, centred: bool) -> None:
    epsilon = attributes(node, {"epsilon": 1e-12}, {})["epsilon"]
    a = state.value(node, 0)
    total = state.emit(Step(Op("add"), a=a, b=state.value(node, 1, a.width)), a.width)
    step = _norm_step(node, 2, total.width, epsilon, centred)
    step.a = total
    state.bind(node, state.emit(step, total.width))
    state.bind(node, total, output=3)


def _norm_step(node: ir.Node, gain: int, size: int, epsilon: float, centred: bool) -> Step:
    """The node's last input is its `gain`, or for a LayerNorm the optional bias after that."""
    only_inputs(node, gain + 1 + centred)
    step = Step(Op("norm", epsilon=epsilon), norm=vector_at(node, gain, size))
    if centred:
        biased = input_at(node, gain + 1) is not None
        step.shift = vector_at(node, gain + 1, size) if biased else np.zeros(size, np.float32)
    return step
