"""One graph from float to static int8: plan, calibrate, balance, round."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.layers import LayerRecord
from modelkiln.quantize.quality.decoder import is_decoder
from modelkiln.quantize.quality.samples import Runs, read_runs
from modelkiln.quantize.quality.sessions import Session
from modelkiln.quantize.sites import Site, survey
from modelkiln.quantize.static.balance import find_groups, headroom
from modelkiln.quantize.static.conversion import Calibration, round_activations, round_weights
from modelkiln.quantize.static.observer import Grid, observe_channels, observe_ranges
from modelkiln.quantize.static.plan import OVERRIDDEN, Plan, make_plan
from modelkiln.quantize.static.preparation import fold_batch_norm, raise_opset
from modelkiln.quantize.static.tables import round_table

if TYPE_CHECKING:
    from modelkiln.quantize.job import Job


@dataclass(frozen=True)
class Static:
    layers: list[LayerRecord]
    others: dict[str, int]  # the nodes without weights that compute in int8, by type
    activations: int
    calibration: str
    passed_over: dict[ir.Value, str]


def quantize_static(job: "Job") -> Static:
    settings, model, folder = job.settings, job.editor.model, job.source.folder
    if is_decoder(model.graph, folder):
        raise UnsupportedError(
            f"{job.part.graph} is a language model's decoder, and {settings.mode} is for vision and "
            "encoder models. Use --mode q4 or q8w, or name another graph with --part."
        )
    assert settings.calibration is not None
    runs = read_runs(settings.calibration, model.graph, folder)
    blocked, kept_names = settings.op_block_list, {node.outputs[0].name for node in job.kept}
    raise_opset(model)
    job.editor = editor = Editor(model)
    kept = {node for node in model.graph.all_nodes() if node.outputs[0].name in kept_names}
    for node in [node for node in model.graph if node.op_type == "Conv" and node not in kept]:
        if not {"Conv", "BatchNormalization"} & set(blocked):
            fold_batch_norm(editor, node)

    plan, layers = make_plan(model.graph, blocked, kept), []
    tables = _tables(model.graph, blocked, kept, plan)
    if plan.observed:
        names = [value.name or "" for value in plan.observed]
        session = Session(job.part.graph, settings.threads, names, settings.library)
        found = _calibrate(plan, session, runs)
        del session
        top = 63 if settings.reduce_range else 127
        layers = round_weights(editor, plan, found, top, settings.per_channel is not False)
        round_activations(editor, plan, found)
    layers = [round_table(editor, sites) for sites in tables] + layers
    editor.sweep()
    others = dict(Counter(node.op_type for node in plan.others))
    return Static(layers, others, len(plan.observed), runs.description, plan.passed_over)


def _calibrate(plan: Plan, session: Session, runs: Runs) -> Calibration:
    groups = list(find_groups(plan))
    axes: dict[str, int | None] = {value.name or "": None for value in plan.observed}
    for group in groups:
        axes |= {
            value.name or "": 1 for value in group.values if group.writers and value.name in axes
        }
    # Where a convolution and a linear read one value, the convolution has its way.
    for layer in sorted(plan.layers.values(), key=lambda layer: layer.is_conv):
        axes[layer.source.name or ""] = layer.channel_axis
    sources = {layer.source.name or "" for layer in plan.layers.values()}
    found = Calibration(observe_channels(session, runs, axes, sources))
    spare = {name: headroom(seen) for name, seen in found.channels.items()}
    for group in groups:
        if (balance := group.balance(found.channels)) is not None:
            found.scales |= {value.name or "": balance.scales for value in group.values}
            spare |= balance.headroom
            spread = balance.scales.reshape(-1, *[1] * (len(group.readers[0].shape) - 2))
            found.exits += [(node, index, spread) for node, index in group.exits]
    ranges = observe_ranges(session, runs, found.channels, found.scales)
    for value in plan.observed:
        name = value.name or ""
        low, high = np.clip(np.multiply(ranges[name], spare[name]), *plan.bounds(value)).tolist()
        found.grids[name] = Grid.spanning(low, high)
    for value, source in plan.pooled.items():
        found.grids[value.name or ""] = found.grids[source.name or ""]
    return found


def _tables(
    graph: ir.Graph, blocked: tuple[str, ...], kept: set[ir.Node], plan: Plan
) -> list[list[Site]]:
    """The lookups in each token table. The other tables are added to what `plan` passes over."""
    found, tables = survey(graph, block_list=blocked), defaultdict(list)
    plan.passed_over = found.passed_over | plan.passed_over
    for site in found.sites:
        if not site.is_linear and site.node in kept:
            plan.passed_over[site.matrix.weight.source] = OVERRIDDEN
        elif not site.is_linear and site.dtype == ir.DataType.FLOAT:
            tables[site.matrix].append(site)
    return list(tables.values())
