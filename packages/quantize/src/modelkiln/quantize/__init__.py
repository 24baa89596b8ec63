"""Makes an ONNX model smaller and faster with 4 or 8 bits a weight, or in float16."""

from modelkiln.quantize.api import quantize

__all__ = ["quantize"]
