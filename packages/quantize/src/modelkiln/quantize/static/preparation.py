"""Merging a BatchNormalization into the convolution before it, which not every exporter does."""

import numpy as np
import onnx_ir as ir

from modelkiln.contract.onnx_weights import MODULE_KEY, find_weight, input_at
from modelkiln.quantize.editing import Editor


def fold_batch_norm(editor: Editor, conv: ir.Node) -> None:
    """The norm would run in float between two integer nodes. Its result keeps its name."""
    result, readers = conv.outputs[0], conv.outputs[0].consumers()
    if len(readers) != 1 or result.is_graph_output() or readers[0].graph is not conv.graph:
        return
    norm, weight, bias = readers[0], find_weight(conv.inputs[1]), input_at(conv, 2)
    if norm.op_type != "BatchNormalization" or len(norm.outputs) > 1 or weight is None:
        return
    stored = [find_weight(value) for value in (*norm.inputs[1:], *filter(None, [bias]))]
    vectors = [one.read().astype(np.float32) for one in stored if one is not None]
    if len(vectors) < len(stored) or weight.tensor.dtype != ir.DataType.FLOAT:
        return
    if any(one is not None and one.source.is_graph_input() for one in (weight, *stored)):
        return
    gain, shift, mean, variance, *added = vectors
    gain = gain / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
    name = weight.source.name or ""
    merged = editor.add(
        conv,
        "Conv",
        [
            conv.inputs[0],
            editor.store(f"{name}.folded", np.ascontiguousarray((weight.read().T * gain).T)),
            editor.store(f"{name}.bias", (sum(added) - mean) * gain + shift),
        ],
        conv.attributes,
    )
    node = merged.producer()
    assert node is not None
    node.name, node.metadata_props[MODULE_KEY] = (
        conv.name,
        conv.metadata_props.get(MODULE_KEY, name),
    )
    editor.replace(norm, merged)
    editor.sweep()
