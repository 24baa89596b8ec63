"""One graph from float to static int8: plan, calibrate, balance, round."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.job import Job, Static
from modelkiln.quantize.opsets import with_opset
from modelkiln.quantize.overrides import OVERRIDDEN
from modelkiln.quantize.running.decoder import is_decoder
from modelkiln.quantize.running.samples import read_runs
from modelkiln.quantize.running.sessions import Session
from modelkiln.quantize.sites import BLOCKED, Site, survey
from modelkiln.quantize.static.balance import find_groups, headroom
from modelkiln.quantize.static.classifier import float_classifier
from modelkiln.quantize.static.conversion import Calibration, round_activations, round_weights
from modelkiln.quantize.static.observer import Channels, Grid, Observer
from modelkiln.quantize.static.plan import OPSET, Plan, make_plan
from modelkiln.quantize.static.preparation import fold_batch_norm
from modelkiln.quantize.static.stem import noisy_stem
from modelkiln.quantize.static.tables import round_table


def quantize_static(job: Job) -> Static:
    settings, model, folder = job.settings, job.editor.model, job.source.folder
    if is_decoder(model.graph, folder):
        raise UnsupportedError(
            f"{job.part.graph} is a language model's decoder, and {settings.mode} is for vision "
            "and encoder models. Use --mode q4 or q8w, or name another graph with --part."
        )
    assert settings.calibration is not None
    runs = read_runs(settings.calibration, model.graph, folder)
    overridden, blocked = {node.outputs[0].name for node in job.kept}, settings.op_block_list
    job.editor = editor = Editor(with_opset(model, OPSET, job.part.graph))
    graph = editor.model.graph
    kept = {n: OVERRIDDEN for n in graph.all_nodes() if n.outputs[0].name in overridden}
    kept |= {node: BLOCKED for node in graph.all_nodes() if node.op_type in blocked}
    for node in list(graph):
        if node.op_type == "Conv" and kept.keys().isdisjoint([node, *node.successors()]):
            fold_batch_norm(editor, node)

    kept |= float_classifier(make_plan(graph, kept))
    plan, layers = make_plan(graph, kept), []
    for layer in plan.layers.values():
        layer.read()  # which names a damaged weight, before calibration finds only its effects
    if plan.observed:
        names = [value.name or "" for value in plan.observed]
        session = Session(job.part.graph, settings.threads, names, settings.library)
        addends = {term: other for term, (other, _) in plan.terms.items()}
        plan, found = _calibrate(graph, plan, kept, Observer(session, runs, addends))
        del session
        top = 63 if settings.reduce_range else 127
        layers = round_weights(editor, plan, found, top, settings.per_channel is not False)
        round_activations(editor, plan, found)
    tables = _tables(graph, blocked, kept, plan)
    layers = [round_table(editor, sites) for sites in tables] + layers
    editor.sweep()
    others = dict(Counter(node.op_type for node in plan.others))
    return Static(layers, others, len(plan.observed), runs.description, plan.passed_over)


def _calibrate(
    graph: ir.Graph, plan: Plan, kept: dict[ir.Node, str], observer: Observer
) -> tuple[Plan, Calibration]:
    axes: dict[str, int | None] = {value.name or "": None for value in plan.observed}
    for group in find_groups(plan):
        names = (value.name or "" for value in group.values)
        axes |= {name: group.readers[0].channel_axis for name in names if name in axes}
    # Where a convolution and a linear read one value, the convolution has its way.
    for layer in sorted(plan.layers.values(), key=lambda layer: layer.is_conv):
        axes[layer.source.name or ""] = layer.channel_axis
    sources = {layer.source.name or "" for layer in plan.layers.values()}
    channels = observer.channels(axes, sources)
    found = _balanced(plan, channels)
    if stem := noisy_stem(graph, plan, found, observer):
        plan = make_plan(graph, stem | kept)
        found = _balanced(plan, channels)
    _set_grids(plan, found, observer.ranges(found.channels, found.scales))
    return plan, found


def _balanced(plan: Plan, channels: Mapping[str, Channels]) -> Calibration:
    """With grids that span all that was seen."""
    found = Calibration({name: channels[name] for v in plan.observed if (name := v.name or "")})
    found.headroom = {name: headroom(seen) for name, seen in found.channels.items()}
    for group in find_groups(plan):
        if (balance := group.balance(found.channels)) is not None:
            found.scales |= {value.name or "": balance.scales for value in group.values}
            found.headroom |= balance.headroom
            found.exits += group.exits
    ranges = {name: seen.extremes(found.scales.get(name, 1)) for name, seen in channels.items()}
    _set_grids(plan, found, ranges)
    return found


def _set_grids(plan: Plan, found: Calibration, ranges: Mapping[str, tuple[float, float]]) -> None:
    widened = {name: np.multiply(ranges[name], spare) for name, spare in found.headroom.items()}
    # A residual branch that is quiet on the calibration data may yet give all of the sum.
    for term, (_, result) in plan.terms.items():
        widened[term][1] = max(widened[term][1], widened[result][1])
    for value in plan.observed:
        name = value.name or ""
        found.grids[name] = Grid.spanning(*np.clip(widened[name], *plan.bounds(value)).tolist())
    for value, source in plan.pooled.items():
        found.grids[value.name or ""] = found.grids[source.name or ""]


def _tables(
    graph: ir.Graph, blocked: tuple[str, ...], kept: dict[ir.Node, str], plan: Plan
) -> list[list[Site]]:
    """The lookups in each token table. The other tables are added to what `plan` passes over."""
    found, tables = survey(graph, block_list=blocked), defaultdict(list)
    plan.passed_over = found.passed_over | plan.passed_over
    for site in found.sites:
        if not site.is_linear and site.node in kept:
            plan.passed_over[site.matrix.weight.source] = kept[site.node]
        elif not site.is_linear and site.dtype == ir.DataType.FLOAT:
            tables[site.matrix].append(site)
    return list(tables.values())
