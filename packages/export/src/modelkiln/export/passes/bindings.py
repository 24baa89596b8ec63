"""Splitting the weights that are too large to bind, each in one way that suits all its readers."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import onnx_ir as ir

from modelkiln.export.passes.cutting import Cut, Cutter, source_of
from modelkiln.export.passes.editing import (
    CannotFix,
    Names,
    Rewrite,
    describe,
    operator_of,
    stored_tensor,
)
from modelkiln.export.passes.shapes import Shapes
from modelkiln.export.passes.sites import Way, divide, ways

# Kernels work in tiles of columns. Whole tiles are fastest, and are summed as they were before.
_TILE = 64
_RANGE_OPSET = 11

_Plan = dict[ir.Node, Way]


def split_weights(
    model: ir.Model, opsets: Mapping[ir.Node, int], shapes: Shapes, names: Names, limit: int
) -> tuple[list[str], dict[ir.Value, str]]:
    """Returns what was done, and why each weight that is still too large could not be split."""
    cutter = Cutter(shapes, names, listed_as_inputs=model.ir_version < 4)
    large = (value for node in opsets for value in node.inputs if value is not None)
    sources = dict.fromkeys(source_of(value) for value in large if shapes[value].nbytes > limit)
    changes, obstacles = [], {}
    for source in sources:
        if source is None or not source.uses():  # scales go with the weight that they belong to
            continue
        try:
            sites, measures = _readers(source, cutter)
            plan = _plan(sites, opsets, cutter, limit)
            plan |= _followers(plan, cutter)
            step = _rows_in_a_piece(plan, cutter, limit)
        except CannotFix as reason:
            obstacles[source] = str(reason)
            continue
        replaceable = source.is_graph_input() and model.ir_version >= 4
        for node in measures:
            _fold_shape(Rewrite(node, names, opsets[node]), cutter)
        for node, way in plan.items():
            rows = way.weight.rows
            bounds = [(start, min(start + step, rows)) for start in range(0, rows, step)]
            new = Rewrite(node, names, opsets[node])
            new.finish([divide(new, way, bounds, cutter)])
        aside = " It is no longer an input that a caller can replace." if replaceable else ""
        changes.append(f"Split tensor {source.name!r} into {len(bounds)} pieces.{aside}")
    return changes, obstacles


def _readers(
    source: ir.Value, cutter: Cutter, planned: Collection[ir.Node] = ()
) -> tuple[dict[ir.Node, list[Way]], list[ir.Node]]:
    """The nodes that compute with the weight, and those that only take its shape."""
    sites, measures, pending = {}, [], [source]
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            raise CannotFix("it is an output of its graph")
        for node, index in value.uses():
            if node in planned:
                continue
            found = ways(node, cutter)
            if found and found[0].weight.value is value:
                sites[node] = found
            elif operator_of(node) == "Shape":
                measures.append(node)
            elif index == 0 and source_of(node.outputs[0]) is source:
                pending.append(node.outputs[0])
            else:
                raise CannotFix(f"{describe(node)} needs it whole")
    if not sites:
        raise CannotFix("no node computes with it")
    return sites, measures


def _plan(
    sites: Mapping[ir.Node, list[Way]], opsets: Mapping[ir.Node, int], cutter: Cutter, limit: int
) -> _Plan:
    """A way for each node, all of which cut the stored tensor alike."""
    reason = "its readers need it cut along different axes, which would store it twice"
    plans: dict[Cut, _Plan] = {}
    for node, options in sites.items():
        for way in options:
            try:
                if way.looks_up and opsets[node] < _RANGE_OPSET:
                    raise CannotFix(f"cutting a table between rows needs opset {_RANGE_OPSET}")
                _rows_that_fit(way, cutter, limit)
            except CannotFix as error:
                reason = str(error)
                continue
            plans.setdefault(_stored(way.weight, cutter), {})[node] = way
    for plan in plans.values():
        if len(plan) == len(sites):
            return plan
    raise CannotFix(reason)


def _followers(plan: _Plan, cutter: Cutter) -> _Plan:
    """The other readers of the scales that are cut with a weight, so that those are stored once."""
    found: _Plan = {}
    for way in plan.values():
        for cut in list(way.cuts.values())[1:]:
            stored = _stored(cut, cutter)
            with suppress(CannotFix):
                for node, options in _readers(stored.value, cutter, plan)[0].items():
                    for option in options:
                        if _stored(option.weight, cutter) == stored:
                            found[node] = option
    return found


def _stored(cut: Cut, cutter: Cutter) -> Cut:
    return next(part for part in cutter.trace(cut) if stored_tensor(part.value) is not None)


def _rows_in_a_piece(plan: _Plan, cutter: Cutter, limit: int) -> int:
    """For as few pieces as can be, of about one size."""
    rows = next(iter(plan.values())).weight.rows
    most = min(_rows_that_fit(way, cutter, limit) for way in plan.values())
    unit = next(unit for unit in (_TILE, 8, 1) if unit <= most)  # 8 rows are always whole bytes
    count = -(-rows // (most // unit * unit))
    return -(-rows // (count * unit)) * unit


def _rows_that_fit(way: Way, cutter: Cutter, limit: int) -> int:
    cuts = [part for cut in way.cuts.values() for part in cutter.trace(cut)]
    sizes = [cutter.shapes[cut.value].nbytes for cut in cuts]
    rows = limit * way.weight.rows // max(sizes)
    packed = any(size % (cut.outer * cut.rows) for cut, size in zip(cuts, sizes, strict=True))
    if rows < (8 if packed else 1):
        raise CannotFix("its smallest piece would still be too large")
    return rows


def _fold_shape(new: Rewrite, cutter: Cutter) -> None:
    (value,) = new.old.inputs
    assert value is not None
    shape, attributes = cutter.shape(value), new.old.attributes
    new.finish([new.constant(shape[attributes.get_int("start") : attributes.get_int("end")])])
