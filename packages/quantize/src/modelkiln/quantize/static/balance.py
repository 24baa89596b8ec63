"""Evening out an activation's channels, which share one grid, at the cost of the next weights.

Between convolutions this is free: a channel's scale passes through Relu, pooling and Add, so it
moves into the weights on both sides. Before a linear it takes one Mul.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modelkiln.quantize.static.observer import Channels, Doubles
from modelkiln.quantize.static.plan import Floats, Layer, Plan

_SCALING = ("Relu", "MaxPool", "AveragePool", "Add")
# The quantile of the channels' ranges below which all count as equal, as a channel that is quiet on
# the calibration data may not be elsewhere, and the power of the rest that is divided out.
_CHOICES = ((1.0, 0.0), (0.9, 1.0), (0.5, 0.5), (0.5, 1.0), (0.1, 0.5), (0.1, 0.75), (0.1, 1.0))
_WORTH_A_MUL = 0.8  # of the noise without it
_LARGEST_SCALE = 4096.0
_CAUTION = 0.75  # the power of one half's excess over the other that is expected of new inputs
# How much a channel's peak may differ between the halves at no cost, and the most that counts.
_STEADY, _UNSTEADY = 1.5, 4.0
_FEEDBACK = 0.25  # the share of the weights' noise that error feedback leaves


@dataclass
class Group:
    """Values whose channels must all be divided by the same numbers."""

    values: list[ir.Value]
    readers: list[Layer]
    entered: bool = False  # one is computed in float, and needs a Mul to divide it
    # The float readers, for which a Mul undoes the division of the value that is named.
    exits: list[tuple[ir.Node, int, str]] = field(default_factory=list)

    def balance(self, channels: Mapping[str, Channels]) -> "Balance | None":
        """None where the channels are best left as they are."""
        seen = {name: channels[name] for v in self.values if (name := v.name or "") in channels}
        if len({len(each.high) for each in seen.values()}) != 1:  # an Add broadcasts
            return None
        choices = [_balance(seen, *choice) for choice in _CHOICES]
        steps = {name: [c.step(name, each) ** 2 for c in choices] for name, each in seen.items()}
        # A value that no layer reads is a term of one that some layer does.
        unread = seen.keys() - {layer.source.name for layer in self.readers}
        terms = np.mean([steps[name] for name in sorted(unread)] or [[0.0]], axis=0)
        noise = np.zeros(len(choices))
        for layer in self.readers:
            name = layer.source.name or ""
            noise += _noise(layer, seen[name], choices, terms + steps[name])
        best = int(noise.argmin())
        worth = _WORTH_A_MUL if self.entered or self.exits else 1
        return choices[best] if noise[best] < worth * noise[0] else None


@dataclass(frozen=True)
class Balance:
    scales: Floats
    headroom: dict[str, float]  # by the value's name

    def step(self, name: str, seen: Channels) -> float:
        low, high = seen.extremes(self.scales)
        return (high - low) * self.headroom[name] / 255


def headroom(seen: Channels, scales: Sequence[Floats | float] = (1.0, 1.0)) -> float:
    """How much wider than the calibration data a range should be, for the inputs to come.

    Each half of the data stands in for those of the other, whose `scales` it is divided by.
    """
    growth = [1.0]
    for own, other, divisor in zip(seen.peaks, seen.peaks[::-1], scales, strict=True):
        if own.any():
            growth.append(float((other / divisor).max() / (own / divisor).max()))
    # Late channels answer to things that some images lack. Where many do, more surprises are due.
    most, least = np.maximum(*seen.peaks), np.minimum(*seen.peaks)
    lively = (most >= np.median(most)) & (least > 0)
    unsteadiness = np.quantile(most[lively] / least[lively], 0.95) if lively.any() else 1
    return float(max(max(growth) ** _CAUTION, min(unsteadiness, _UNSTEADY) / _STEADY))


def _balance(seen: Mapping[str, Channels], floor: float, strength: float) -> Balance:
    def scales(peaks: list[Doubles]) -> Floats:
        shares = np.max([each / (each.max() or 1) for each in peaks], axis=0)
        # A channel that is quiet on the calibration data may not be elsewhere.
        usual = np.quantile(shares[shares > 0], floor) if shares.any() else 1
        return np.asarray(np.clip(shares / usual, 1, _LARGEST_SCALE) ** strength, np.float32)

    halves = [scales([each.peaks[half] for each in seen.values()]) for half in (0, 1)]
    whole = scales([np.maximum(*each.peaks) for each in seen.values()])
    return Balance(whole, {name: headroom(each, halves) for name, each in seen.items()})


def find_groups(plan: Plan) -> Iterator[Group]:
    for value, nodes in plan.operands.items():
        linears = [plan.layers[n] for n in nodes if n in plan.layers and n.op_type != "Conv"]
        if len(linears) == len(nodes):
            yield Group([value], linears, entered=True)
    visited: set[ir.Value] = set()
    for layer in plan.layers.values():
        if layer.is_conv and layer.source not in visited:
            group, sound = _spread(layer.source, plan)
            visited.update(group.values)
            if sound:
                yield group


def _spread(start: ir.Value, plan: Plan) -> tuple[Group, bool]:
    """The group of a convolution's input, and whether its scales can be had and undone."""
    group, sound, pending = Group([], []), True, [start]

    def passes(node: ir.Node) -> bool:
        is_relu = node.op_type == "Relu" and not node.domain and node.outputs[0] in plan.results
        return node.op_type in _SCALING and (is_relu or node in plan.others)

    while pending:
        if (value := pending.pop()) in group.values:
            continue
        group.values.append(value)
        writer, uses = value.producer(), value.uses()
        if value in plan.operands:
            group.entered = True
            sound &= any(node.op_type == "Conv" for node in plan.operands[value])  # for its shape
            uses = [use for use in uses if use.node in plan.operands[value]]
        elif value.is_graph_output() or writer is None:
            sound = False
        elif passes(writer):
            pending += filter(None, writer.inputs)
        else:
            sound &= writer in plan.layers
        for node, index in uses:
            if node in plan.layers and node.op_type == "Conv":
                group.readers.append(plan.layers[node])
            elif passes(node):
                pending.append(node.outputs[0])
            elif value in plan.results and node not in plan.layers and node not in plan.others:
                group.exits.append((node, index, value.name or ""))
            else:
                sound = False
    return group, sound


def _noise(layer: Layer, seen: Channels, choices: list[Balance], squared_steps: Doubles) -> Doubles:
    """For each choice of scales, the noise that rounding adds to the result, against its power."""
    weight, noise = layer.read(), []
    peaks, energy = np.abs(weight).max(3), np.square(weight).sum((1, 3)).ravel()
    for choice, squared_step in zip(choices, squared_steps, strict=True):
        squares = np.square(choice.scales)
        weight_steps = (peaks * choice.scales.reshape(layer.groups, 1, -1)).max(2) / 127
        power = (seen.power / squares).reshape(layer.groups, -1).sum(1) * weight.shape[3]
        of_weights = _FEEDBACK * np.square(weight_steps).sum(1) @ power
        noise.append(squared_step * (energy @ squares) + of_weights)
    return np.asarray(np.divide(noise, max(float(energy @ seen.power), 1e-30)))
