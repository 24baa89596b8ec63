"""Makes an ONNX model smaller and faster by storing its weights in blocks of 4 or 8 bits."""

from modelkiln.quantize.api import quantize

__all__ = ["quantize"]
