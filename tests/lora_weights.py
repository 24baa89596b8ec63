"""The weights that a quantized graph stands for, read without the engine."""

import base64
import json
from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper


def rounded_weights(path):
    """Each quantized module's matrix, [outputs, inputs], and the names that have folded scales."""
    model = onnx.load(path)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    makers = {node.output[0]: node for node in model.graph.node}
    folds = json.loads(_metadata(model)["modelkiln.folds"])
    vectors = [np.frombuffer(base64.b64decode(text), "<f2") for text in folds["scales"]]

    def read(name):
        return stored[name] if name in stored else read(makers[name].input[0])

    nodes, parts, lookups = list(model.graph.node), defaultdict(list), defaultdict(list)
    for node in (node for node in nodes if node.op_type == "Gather"):
        lookups[node.input[1]].append(node)
    for node in (node for node in nodes if "modelkiln.module" in _metadata(node)):
        settings = {found.name: helper.get_attribute_value(found) for found in node.attribute}
        if node.op_type == "MatMulNBits":
            codes, scales = map(read, node.input[1:3])
        elif node.op_type == "Gather" and read(node.input[0]).dtype == np.uint8:
            codes = read(node.input[0])
            scales = next(read(n.input[0]) for n in lookups[node.input[1]] if n is not node)
        else:
            continue
        codes, middle = codes.reshape(*scales.shape, -1), 128
        if codes.shape[-1] == 16:  # bytes, in a block of 32
            codes, middle = np.stack([codes & 15, codes >> 4], axis=-1), 8
        levels = codes.reshape(*scales.shape, 32).astype(np.float32) - middle
        values = (levels * scales[..., None]).reshape(len(codes), -1)[:, : settings.get("K")]
        module, rows = map(_metadata(node).get, ("modelkiln.module", "modelkiln.rows"))
        name = f"{module}[{rows}]" if rows else module
        if name in folds["inputs"]:
            values = values / vectors[folds["inputs"][name]]
        if name in folds["outputs"]:
            values = values * vectors[folds["outputs"][name]][:, None]
        parts[module].append(values)
    return {name: np.vstack(found) for name, found in parts.items()}, set(folds["inputs"])


def _metadata(proto):
    return {entry.key: entry.value for entry in proto.metadata_props}
