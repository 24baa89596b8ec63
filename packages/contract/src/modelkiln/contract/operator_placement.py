"""Telling the user where a graph's nodes run, or that one can run nowhere (the `onnx` extra)."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from modelkiln.contract.errors import UnsupportedError
from modelkiln.contract.operator_library import OperatorLibrary, function_name
from modelkiln.contract.operator_plan import Placed

_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.", "org.pytorch.aten", "trt.")


def all_delegated(model: ir.Model) -> list[Placed]:
    return [
        Placed(
            node.name or next((value.name for value in node.outputs if value.name), node.op_type),
            f"{node.domain}::{node.op_type}" if node.domain else node.op_type,
        )
        for node in model.graph.all_nodes()
    ]


def refuse_unknown(
    placement: Iterable[Placed], model: ir.Model, name: str, library: OperatorLibrary | None
) -> None:
    """Raise for a node of the graph `name` that is left to onnxruntime, in a domain it lacks."""
    local = {f"{domain}::{op_type}" for domain, op_type, _ in model.functions}
    for one in placement:
        domain, _, op_type = one.operator.rpartition("::")
        known = not domain or domain.startswith(_RUNTIME_DOMAINS) or one.operator in local
        if known or one.function is not None:
            continue
        function = function_name(domain, op_type)
        if library is None:
            remedy = f"Give --so-library a library that has the function {function}."
        elif one.reason:
            remedy = f"{function} does not take it either: {one.reason}."
        else:
            remedy = f"Add the function {function} to {library.path}."
        raise UnsupportedError(
            f"The node {one.node} of {name} is a {one.operator}, which onnxruntime does not know. "
            f"{remedy}"
        )


def summarised(nodes: Sequence[Placed], name: str, library: OperatorLibrary | None) -> str:
    if library is None:
        return f"All {len(nodes):,} nodes of {name} run in onnxruntime."
    if count := sum(one.function is not None for one in nodes):
        return f"{count:,} of the {len(nodes):,} nodes run in {library.path}."
    reasons = Counter(f"{one.operator}: {one.reason}" for one in nodes if one.reason)
    why = (
        f"It declines {reasons.most_common(1)[0][0]}"
        if reasons
        else "It exports no tvm-ffi function for any of them"
    )
    return f"No node of {name} runs in {library.path}, so onnxruntime runs them all. {why}."
