"""Quantized operators on NumPy arrays. A code stands for `(code - zero_point) * scale`.

A zero point is a NumPy integer or array, whose type is that of the codes.
"""

import numpy as np
import tvm_ffi

from ._ops import ops


def choose_qparams(x, quant_min=-128, quant_max=127):
    """The scale and zero point whose codes span `x`, and on which 0 is exact."""
    return _call(ops.quantized_ChooseQparams, x, quant_min=quant_min, quant_max=quant_max)


def quantize_per_tensor(x, scale, zero_point):
    return _call(ops.onnx_QuantizeLinear, x, _one(scale), zero_point)[0]


def quantize_per_channel(x, scales, zero_points, axis):
    return _call(ops.onnx_QuantizeLinear, x, scales, zero_points, axis=axis)[0]


def dequantize_per_tensor(codes, scale, zero_point):
    return _call(ops.onnx_DequantizeLinear, codes, _one(scale), zero_point)[0]


def dequantize_per_channel(codes, scales, zero_points, axis):
    return _call(ops.onnx_DequantizeLinear, codes, scales, zero_points, axis=axis)[0]


def add(a, a_scale, a_zero_point, b, b_scale, b_zero_point, scale, zero_point):
    """The codes of `a + b`, which broadcast."""
    terms = (a, _one(a_scale), a_zero_point, b, _one(b_scale), b_zero_point)
    return _call(ops.com_microsoft_QLinearAdd, *terms, _one(scale), zero_point)[0]


def mixed_linear(x, weight, scales, zero_points=None, bias=None):
    """Float `x` [..., K] times the 8-bit `weight` [N, K], which has a scale for each row."""
    return _call(ops.modelkiln_MixedLinear, x, weight, scales, zero_points, bias, transB=1)[0]


def embedding_byte(codes, scales, ids, zero_points=None):
    """Rows of int8 `codes` [rows, columns] with a scale each, or of uint8 blocks about 128."""
    return _rows(codes, scales, ids, zero_points, 8)


def embedding_4bit(codes, scales, ids, zero_points=None):
    """Rows of uint8 `codes` [rows, blocks, bytes]: nibbles about 8, the low one first."""
    return _rows(codes, scales, ids, zero_points, 4)


def _rows(codes, scales, ids, zero_points, bits):
    rows = _call(ops.modelkiln_Embedding, codes, scales, ids, zero_points, bits=bits)[0]
    return rows.reshape(*np.shape(ids), np.prod(rows.shape[np.ndim(ids) :]))


def _one(scale):
    return np.asarray(scale, np.float32).reshape(())


def _call(function, *arrays, **attributes):
    dense = (None if array is None else np.require(array, requirements="CAW") for array in arrays)
    inputs = [None if array is None else tvm_ffi.from_dlpack(array) for array in dense]
    return tuple(np.from_dlpack(output) for output in function(inputs, attributes))


__all__ = [
    "add",
    "choose_qparams",
    "dequantize_per_channel",
    "dequantize_per_tensor",
    "embedding_4bit",
    "embedding_byte",
    "mixed_linear",
    "quantize_per_channel",
    "quantize_per_tensor",
]
