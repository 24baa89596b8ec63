"""Evening out an activation's channels, which share one grid, at the cost of the next weights.

Between convolutions this is free: a channel's scale passes through Relu, pooling and Add, so it
moves into the weights on both sides. Before a linear it takes one Mul.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.quantize.static.observer import Channels, Doubles
from modelkiln.quantize.static.plan import Floats, Layer, Plan

_SCALING = ("Relu", "MaxPool", "AveragePool", "Add")
_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_WORTH_A_MUL = 0.8  # of the noise without it
_LARGEST_SCALE = 4096.0
_USUAL = 0.5
_CAUTION = 1.0
_MOST_HEADROOM = 4.0
_FEEDBACK = 0.25  # the share of the weights' noise that error feedback leaves


@dataclass
class Group:
    """Values whose channels must all be divided by the same numbers."""

    values: list[ir.Value]
    readers: list[Layer]
    writers: list[Layer]  # none: a Mul does the division
    exits: list[tuple[ir.Node, int]]  # float readers, for which a Mul undoes it

    def balance(self, channels: Mapping[str, Channels]) -> "Balance | None":
        """None where the channels are best left as they are."""
        seen = {name: channels[name] for v in self.values if (name := v.name or "") in channels}
        if len({len(each.high) for each in seen.values()}) != 1:  # an Add broadcasts
            return None
        choices = [_balance(seen, strength) for strength in _STRENGTHS]
        noise = np.sum([_noise(layer, seen, choices) for layer in self.readers], axis=0)
        best = int(noise.argmin())
        worth = 1 if self.writers and not self.exits else _WORTH_A_MUL
        return choices[best] if noise[best] < worth * noise[0] else None


@dataclass(frozen=True)
class Balance:
    scales: Floats
    headroom: dict[str, float]  # by the value's name


def headroom(seen: Channels, scales: Sequence[Floats | float] = (1.0, 1.0)) -> float:
    """How much wider than the calibration data a range should be, for the inputs to come.

    Each half of the data stands in for those of the other, whose `scales` it is divided by.
    """
    growth = [1.0]
    for own, other, divisor in zip(seen.peaks, seen.peaks[::-1], scales, strict=True):
        if own.any():
            growth.append(float((other / divisor).max() / (own / divisor).max()))
    return float(min(max(growth) ** _CAUTION, _MOST_HEADROOM))


def _balance(seen: Mapping[str, Channels], strength: float) -> Balance:
    def scales(peaks: list[Doubles]) -> Floats:
        shares = np.max([each / (each.max() or 1) for each in peaks], axis=0)
        # A channel that is quiet on the calibration data may not be elsewhere.
        usual = np.quantile(shares[shares > 0], _USUAL) if shares.any() else 1
        return np.asarray(np.clip(shares / usual, 1, _LARGEST_SCALE) ** strength, np.float32)

    halves = [scales([each.peaks[half] for each in seen.values()]) for half in (0, 1)]
    whole = scales([np.maximum(*each.peaks) for each in seen.values()])
    return Balance(whole, {name: headroom(each, halves) for name, each in seen.items()})


def find_groups(plan: Plan) -> Iterator[Group]:
    for value, nodes in plan.operands.items():
        linears = [plan.layers[n] for n in nodes if n in plan.layers and n.op_type != "Conv"]
        if len(linears) == len(nodes):
            yield Group([value], linears, [], [])
    visited: set[ir.Value] = set()
    for node, layer in plan.layers.items():
        if layer.is_conv and node.outputs[0] not in visited:
            group, sound = _spread(node.outputs[0], plan)
            visited.update(group.values)
            if sound and group.readers:
                yield group


def _spread(start: ir.Value, plan: Plan) -> tuple[Group, bool]:
    group, sound, pending = Group([], [], [], []), True, [start]

    def passes(node: ir.Node) -> bool:
        is_relu = node.op_type == "Relu" and not node.domain and node.outputs[0] in plan.results
        return node.op_type in _SCALING and (is_relu or node in plan.others)

    while pending:
        if (value := pending.pop()) in group.values:
            continue
        group.values.append(value)
        writer = value.producer()
        if writer is not None and writer in plan.layers and writer.op_type == "Conv":
            group.writers.append(plan.layers[writer])
        elif writer is not None and passes(writer):
            pending += filter(None, writer.inputs)
        else:
            sound = False
        sound &= not value.is_graph_output()
        for node, index in value.uses():
            if node in plan.layers and node.op_type == "Conv":
                group.readers.append(plan.layers[node])
            elif passes(node):
                pending.append(node.outputs[0])
            elif value in plan.results and node not in plan.layers and node not in plan.others:
                group.exits.append((node, index))
            else:
                sound = False
    return group, sound


def _noise(layer: Layer, channels: Mapping[str, Channels], choices: list[Balance]) -> Floats:
    """For each choice of scales, the noise that rounding adds to the result, against its power."""
    name = layer.source.name or ""
    weight, seen = layer.read(), channels[name]
    peaks, energy = np.abs(weight).max(3), np.square(weight).sum((1, 3)).ravel()
    signal, noise = max(float(energy @ seen.power), 1e-30), []
    for choice in choices:
        scales = choice.scales
        step = (
            ((seen.high / scales).max() - (seen.low / scales).min()) * choice.headroom[name] / 255
        )
        steps = (peaks * scales.reshape(layer.groups, 1, -1)).max(2) / 127
        power = (seen.power / np.square(scales)).reshape(layer.groups, -1).sum(1) * weight.shape[3]
        noise.append(
            step**2 * (energy @ np.square(scales)) + _FEEDBACK * np.square(steps).sum(1) @ power
        )
    return np.asarray(np.array(noise) / signal, np.float32)
