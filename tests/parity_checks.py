"""Comparing an engine with stock onnxruntime on the graph that it was built from."""

import json
import shutil

import numpy as np
import onnx
from export_reference import (
    onnxruntime_logits,
)

from modelkiln.contract import Bundle

PRECISE = {"backend": "native", "activations": "float", "kv_dtype": "fp32"}
HALF = onnx.TensorProto.FLOAT16


def distance(logits, expected):
    assert logits.shape == expected.shape
    return np.abs(logits - expected).max() / np.abs(expected).max()


def operations(folder):
    return json.loads((folder / "plan.json").read_text())["ops"]


def with_float_activations(bundle, folder):
    """A copy in which onnxruntime may round activations neither to int8 nor to fp16."""
    copy = Bundle(shutil.copytree(bundle, folder))
    model = onnx.load(copy.graph())
    tensors = [*model.graph.initializer]
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        tensors.append(attribute.t)
        if attribute.name == "accuracy_level":
            attribute.i = 0
        elif (attribute.name, attribute.i) == ("to", HALF):
            attribute.i = onnx.TensorProto.FLOAT
    for tensor in (tensor for tensor in tensors if tensor.data_type == HALF):
        values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    del model.graph.value_info[:]
    copy.graph().write_bytes(model.SerializeToString())
    return copy


def stock(bundle, ids):
    return onnxruntime_logits(bundle, np.array([ids]), [len(ids)])[0]
