"""Leaving no bfloat16 tensor behind a Cast: browsers' runtimes do not have the type."""

import onnx_ir as ir

from modelkiln.quantize.editing import Editor
from modelkiln.quantize.tensors import store_as


def widen_bfloat16(editor: Editor) -> None:
    """Store as float32, exactly, each bfloat16 initializer that only Casts read."""
    for graph in editor.model.graphs():
        for value in graph.initializers.values():
            tensor, casts = value.const_value, value.consumers()
            if tensor is None or tensor.dtype != ir.DataType.BFLOAT16:
                continue
            if value.is_graph_input() or value.is_graph_output():
                continue
            if any(node.op_type != "Cast" for node in casts):
                continue
            store_as(value, tensor, ir.DataType.FLOAT)
            for cast in casts:
                if cast.attributes.get_int("to") == ir.DataType.FLOAT:
                    for use in cast.outputs[0].uses():
                        editor.set_input(use.node, use.idx, value)
    editor.sweep()
