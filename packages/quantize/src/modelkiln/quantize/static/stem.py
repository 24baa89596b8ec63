"""Whether the first layers should stay in float.

In many convolutional networks they are the lesser part of the work, but the source of most of the
error, since all the later layers amplify it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.layers import decibels, squares
from modelkiln.quantize.running.sessions import Feed, Session
from modelkiln.quantize.static.conversion import Calibration
from modelkiln.quantize.static.observer import Channels, Observer
from modelkiln.quantize.static.plan import OPSET, Plan

_MOST_WORK, _MOST_WEIGHTS = 0.35, 0.05  # of the model's
_LEAST_NOISE, _EXCESS = 1 / 3, 1.25  # their share of it, and that over their share of the work
_HARMLESS_DB = 45.0
_TRIALS = 8


def noisy_stem(
    graph: ir.Graph, plan: Plan, found: Calibration, observer: Observer
) -> dict[ir.Node, str]:
    """The nodes to leave alone, if any, each with the reason."""
    nodes, values, work = _stem(graph, plan, found.channels)
    if not nodes:
        return {}
    runs, session = observer.runs, observer.session
    feeds = list(replace(runs, items=runs.items[:: math.ceil(len(runs) / _TRIALS)]))
    with progress.stage("Trying the first layers"):
        exact = [session.run(session.outputs, feed) for feed in feeds]
        signal, total = _noise(session, plan, plan.observed, found, feeds, exact)
        if decibels(signal, total) > _HARMLESS_DB:
            return {}
        share = min(_noise(session, plan, values, found, feeds, exact)[1] / total, 1)
    reason = (
        f"among the first layers, which do {work:.0%} of the work but gave {share:.0%} of the noise"
    )
    return dict.fromkeys(nodes, reason) if share > max(_LEAST_NOISE, _EXCESS * work) else {}


def _stem(
    graph: ir.Graph, plan: Plan, channels: Mapping[str, Channels]
) -> tuple[list[ir.Node], list[ir.Value], float]:
    """The most leading nodes that are cheap enough and hand on one rounded value.

    With them come the values that would no longer be rounded, and their share of the work.
    """
    costs = {}
    for node, layer in plan.layers.items():
        size, strides = math.prod(layer.shape), math.prod(node.attributes.get_ints("strides", ()))
        costs[node] = np.array([size * channels[layer.source.name or ""].count / strides, size])
    if not costs:
        return [], [], 0.0
    total, spent = np.sum(list(costs.values()), axis=0), np.zeros(2)
    observed, done = set(plan.observed), dict[ir.Node, None]()
    made = [value for value in graph.inputs if value in observed]
    best: tuple[list[ir.Node], list[ir.Value], float] = ([], [], 0.0)
    for node in graph:
        spent += costs.get(node, 0) / total
        if spent[0] > _MOST_WORK or spent[1] > _MOST_WEIGHTS:
            break
        done[node] = None
        made += [value for value in node.outputs if value in observed]
        live = [value for value in made if not done.keys() >= set(value.consumers())]
        if spent.any() and len(live) == 1 and live[0] in node.outputs:
            best = (list(done), [value for value in made if value not in live], float(spent[0]))
    return best


def _noise(
    original: Session,
    plan: Plan,
    values: Sequence[ir.Value],
    found: Calibration,
    feeds: list[Feed],
    exact: list[Feed],
) -> tuple[float, float]:
    """The outputs' sum of squares, and that of their error when only `values` are rounded."""
    session = original.to_edit(OPSET)
    editor, copies = Editor(session.model), ir.convenience.create_value_mapping(session.model.graph)
    places = {node: place for place, node in enumerate(session.model.graph)}
    for value in values:
        name = value.name or ""
        readers = {node.outputs[0].name for node in plan.operands.get(value, ())}
        uses = [use for use in copies[name].uses() if use.node in places]
        uses = [use for use in uses if not readers or use.node.outputs[0].name in readers]
        if (first := min((u.node for u in uses), key=places.__getitem__, default=None)) is None:
            continue
        step = editor.store("step", np.asarray(found.grids[name].scale * found.spread(name)))
        levels = editor.add(first, "Round", [editor.add(first, "Div", [copies[name], step])])
        rounded = editor.add(first, "Mul", [levels, step])
        for node, index in uses:
            node.replace_input_with(index, rounded)
    sums = np.zeros(2)
    for feed, expected in zip(feeds, exact, strict=True):
        for name, result in session.run(session.outputs, feed).items():
            sums += squares(expected[name], result)
    return float(sums[0]), float(sums[1])
