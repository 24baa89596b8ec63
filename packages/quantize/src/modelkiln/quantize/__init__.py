"""Makes an ONNX model smaller and faster with weights in blocks of 4 or 8 bits, or in float16."""

from modelkiln.quantize.api import quantize

__all__ = ["quantize"]
