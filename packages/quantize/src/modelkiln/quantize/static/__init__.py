"""Static int8: activations and weights in QuantizeLinear and DequantizeLinear pairs."""

from modelkiln.quantize.static.quantization import quantize_static

__all__ = ["quantize_static"]
