"""Replacing the calls of a model's local functions by their bodies (the `onnx` extra)."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from modelkiln.contract.errors import DamagedFileError

_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def inline_functions(model: ir.Model) -> bool:
    """Whether the calls were replaced. If one cannot be, the model is left as it is.

    A function may import another opset than the model, as long as its operators mean the same.
    """
    functions = list(model.functions.values())
    if not functions:
        return False
    opsets = {key: n for function in functions for key, n in function.opset_imports.items()}
    opsets |= model.opset_imports
    for root in (model.graph, *(function.graph for function in functions)):
        for node in root.all_nodes():
            if node.op_identifier() in model.functions:
                if any(attribute.type in _GRAPHS for attribute in node.attributes.values()):
                    return False
            elif _since(node, root.opset_imports) != _since(node, opsets):
                return False
    for function in functions:
        function.opset_imports.update({key: opsets[key] for key in function.opset_imports})
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.InvariantError) as error:
        raise DamagedFileError(f"The model's local functions are not valid: {error}") from error
    return True


def _since(node: ir.Node, opsets: dict[str, int]) -> int:
    """The version in which the node's operator got the meaning that it has under `opsets`."""
    version = opsets.get(node.domain, 1)
    try:
        return onnx.defs.get_schema(node.op_type, version, node.domain).since_version
    except onnx.defs.SchemaError:
        return version
