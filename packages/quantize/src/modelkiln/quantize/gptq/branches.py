"""Seeing into an If whose branch the calibration data decides, as in a merged decoder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.quantize.blocks import Matrix
from modelkiln.quantize.gptq.stages import State, name
from modelkiln.quantize.sites import Site, survey
from modelkiln.quantize.source import open_part


def flattened(
    path: Path, model: ir.Model, sites: Sequence[Site], feeds: Sequence[State]
) -> tuple[ir.Model, list[Site]]:
    """A model to run, and the sites of its main graph. They keep the matrices of `sites`."""
    if all(site.node.graph is model.graph for site in sites):
        return model, list(sites)
    copy = open_part(path).model
    for node in [node for node in copy.graph if node.op_type == "If"]:
        given = [feed.get(name(node.inputs[0])) for feed in feeds]
        if (taken := {None if g is None else bool(g.all()) for g in given}) in ({True}, {False}):
            _inline(node, node.attributes["then_branch" if taken.pop() else "else_branch"])
    matrices = {_key(site.matrix): site.matrix for site in sites}
    return copy, [
        replace(site, matrix=matrices[_key(site.matrix)])
        for site in survey(copy.graph).sites
        if site.node.graph is copy.graph and _key(site.matrix) in matrices
    ]


def _key(matrix: Matrix) -> object:
    return matrix.name, matrix.shape, matrix.weight.transposed


def _inline(node: ir.Node, attribute: ir.Attr) -> None:
    graph, branch = node.graph, attribute.as_graph()
    assert graph is not None
    results, steps = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(steps)
    for key in list(branch.initializers):
        graph.register_initializer(branch.initializers.pop(key))
    for output, value in zip(node.outputs, results, strict=True):
        if value.name == output.name:
            value.name = f"{value.name}/branch"
        steps.append(ir.node("Identity", [value]))
        steps[-1].outputs[0].name = output.name
        if output in graph.outputs:
            graph.outputs[graph.outputs.index(output)] = steps[-1].outputs[0]
        ir.convenience.replace_all_uses_with(output, steps[-1].outputs[0])
    graph.insert_before(node, steps)
    graph.remove(node)
