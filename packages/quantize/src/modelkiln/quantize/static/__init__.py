"""Static int8: activations and weights in QuantizeLinear and DequantizeLinear pairs."""
