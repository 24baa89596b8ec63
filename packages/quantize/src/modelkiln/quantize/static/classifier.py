"""Whether the linear that ends a convolutional network should stay in float.

It runs once for an image, where a convolution runs at every pixel, so rounding it saves next to no
time. And no pooling follows to average its error away: in ResNet-50 it gave a third of the noise.
"""

import math

import onnx_ir as ir

from modelkiln.quantize.static.plan import Plan

_MOST_WEIGHTS = 0.1  # of the model's; a larger one is worth rounding for the file's size
_POOLS = ("GlobalAveragePool", "ReduceMean")
_VIEWS = ("Flatten", "Reshape", "Squeeze", "Identity")


def float_classifier(plan: Plan) -> dict[ir.Node, str]:
    """The node to leave alone, if any, with the reason."""
    if not plan.layers:
        return {}
    *others, last = plan.layers.values()
    if last.is_conv or not _is_pooled(last.source):
        return {}
    convolutions = sum(math.prod(layer.shape) for layer in others if layer.is_conv)
    size = math.prod(last.shape)
    if size > _MOST_WEIGHTS * (convolutions + size):
        return {}
    return {last.node: "the classifier, where rounding adds much noise and saves next to no time"}


def _is_pooled(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type in _VIEWS:
        return _is_pooled(node.inputs[0])
    return node is not None and node.op_type in _POOLS
