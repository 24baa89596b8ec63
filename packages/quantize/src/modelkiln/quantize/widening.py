"""The stored type of the weights that stay floats."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.contract.onnx_weights import Weight
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.tensors import store_as, stored_peak


def store_halved(editor: Editor, weights: Iterable[Weight]) -> None:
    """Store each as float16, behind a Cast to the type that its readers compute in."""
    for value, tensor in {weight.source: weight.tensor for weight in weights}.items():
        if tensor.dtype == ir.DataType.FLOAT16:
            continue
        if (peak := stored_peak(tensor, value.name)) > float(np.finfo(np.float16).max):
            raise UnsupportedError(
                f"Tensor {value.name!r} holds values up to {peak:.3g}, too large for float16. "
                "Override it with fp32."
            )
        store_as(value, tensor, ir.DataType.FLOAT16)
        for node, index in value.uses():
            if node.op_type != "Cast":
                widened = editor.add(node, "Cast", [value], {"to": int(tensor.dtype)})
                node.replace_input_with(index, widened)


def widen_bfloat16(editor: Editor) -> None:
    """Store as float32, exactly, each bfloat16 initializer that only Casts read.

    Browsers' runtimes do not have the type.
    """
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
