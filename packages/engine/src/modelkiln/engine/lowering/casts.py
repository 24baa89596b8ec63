"""A runner computes in fp32 throughout, so where a graph changes precision does not concern it."""

import onnx_ir as ir

_PRECISIONS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def changes_precision(node: ir.Node) -> bool:
    to = node.attributes.get_int("to") if (node.domain, node.op_type) == ("", "Cast") else None
    return to in _PRECISIONS


def bypass_casts(graph: ir.Graph) -> None:
    """Lets the readers of each such Cast read its input.

    If that is not a float, the reader's own rule refuses it. A graph's output keeps its Cast.
    """
    for node in graph:
        if changes_precision(node) and (source := node.inputs[0]) is not None:
            redirect(node.outputs[0], source)


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Nodes that read `old` read `new`, and the maker of `old` no longer counts as a reader."""
    for reader, index in list(old.uses()):
        reader.replace_input_with(index, new)
    maker = old.producer()
    if maker is not None and not old.is_graph_output():
        for index in range(len(maker.inputs)):
            maker.replace_input_with(index, None)
