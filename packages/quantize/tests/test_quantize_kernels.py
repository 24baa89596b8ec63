"""The extension against NumPy, on every tier that this CPU has."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from quantize_graphs import error, normal, q4_0, unpack

from modelkiln.quantize import _kernels
from modelkiln.quantize.blocks import LEVELS, SPANS, pack

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.fixture(params=_kernels.tiers())
def tier(request):
    return request.param


def stored(weight):
    return weight.view(np.uint8), helper.np_dtype_to_tensor_dtype(weight.dtype)


def quantized(tier, weight, bits=4, rows=None, columns=None, importance=None):
    sizes = (*weight.shape, weight.shape[1])
    vectors = [
        np.ones(size, np.float32) if vector is None else vector
        for vector, size in zip((rows, columns, importance), sizes, strict=True)
    ]
    codes, scales, _ = _kernels.quantize(tier, *stored(weight), bits, *vectors, LEVELS[bits])
    return codes, scales.view(np.float16)


def test_the_search_beats_q4_0_and_nears_an_exhaustive_one(tier):
    weight = normal(512, 32)
    tried = np.abs(weight).max(1)[:, None, None] / np.linspace(-12, 12, 960)[:, None]
    rounded = np.clip(np.round(weight[:, None] / tried), -8, 7) * tried
    least = np.sqrt(np.square(rounded - weight[:, None]).sum(2).min(1).sum() / (weight**2).sum())
    found = error(unpack(*quantized(tier, weight)), weight)
    assert found < 0.96 * error(q4_0(weight), weight)
    assert found < 1.01 * least


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (7, 8), (8, 96), (19, 100)])
def test_each_code_is_the_nearest_for_its_scale(tier, bits, dtype, shape):
    weight = normal(*shape).astype(dtype)
    rows, columns = (np.exp(normal(size, seed=1) / 2) for size in shape)
    codes, scales = quantized(tier, weight, bits, rows, columns)
    wanted = weight.astype(np.float32) * columns * rows[:, None]
    wanted = np.pad(wanted, [(0, 0), (0, -shape[1] % 32)])
    step, half = np.repeat(scales.astype(np.float32), 32, 1), 1 << (bits - 1)
    distance = np.abs(unpack(codes, scales) / step - np.clip(wanted / step, -half, half - 1))
    assert distance.max() <= 0.5001
    assert error(unpack(codes, scales), wanted) < 2 / half


def test_important_columns_get_less_error(tier):
    weight, importance = normal(256, 32), np.ones(32, np.float32)
    importance[5] = 100
    plain, weighted = (unpack(*quantized(tier, weight, importance=i)) for i in (None, importance))
    assert error(weighted[:, 5], weight[:, 5]) < 0.7 * error(plain[:, 5], weight[:, 5])


def test_scales_round_as_numpy_rounds_to_float16(tier):
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    # The fit moves a scale by a bit or two, so the ties themselves could go either way.
    wanted = np.concatenate([halves, ties * (1 - 2**-20), -ties * (1 + 2**-20)])
    one, level = np.ones(1, np.float32), np.array([-8], np.float32)
    weight = (wanted * -8)[:, None]
    scales = _kernels.quantize(tier, *stored(weight), 4, np.ones_like(wanted), one, one, level)[1]
    np.testing.assert_array_equal(scales.view(np.float16)[:, 0], wanted.astype(np.float16))


@pytest.mark.parametrize("value", [0.0, 1e-40, 1e-12])
def test_vanishing_blocks_become_zero(tier, value):
    assert not unpack(*quantized(tier, np.full((3, 64), value, np.float32))).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_only_a_bad_values_block_gets_an_infinite_scale(tier, dtype, value):
    weight = normal(9, 70).astype(dtype)
    weight[4, 40] = value
    assert np.argwhere(~np.isfinite(quantized(tier, weight)[1])).tolist() == [[4, 1]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_measure(tier, dtype):
    weight, power = normal(19, 100).astype(dtype), np.exp(normal(100))
    weight[0] *= dtype(1e-5)  # subnormal in float16
    by_column, by_row = _kernels.measure(tier, *stored(weight), power)
    squares = np.square(weight.astype(np.float64))
    np.testing.assert_allclose(by_column, squares.sum(0), rtol=1e-5)
    np.testing.assert_allclose(by_row, squares @ power, rtol=1e-5)


def test_every_tier_and_machine_gives_these_bytes(tier):
    """A change of method changes the digest. Nothing else may."""
    noise = np.frombuffer(hashlib.shake_128(b"weights").digest(2 * 4 * 37 * 200), "<i2")
    weight = (noise.reshape(37, 200, 4).sum(2) / 2**20).astype(np.float32)
    rows, columns = np.abs(weight[:, 0]) * 16, np.abs(weight[0]) * 16
    results = [*_kernels.measure(tier, *stored(weight), columns)]
    for bits in (4, 8):
        results += quantized(tier, weight, bits, rows, columns, np.abs(weight[1]))
    digest = hashlib.sha256(b"".join(array.tobytes() for array in results)).hexdigest()
    assert digest[:16] == "271e62cc176b2d4b"


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
def test_blocks_with_zero_points_on_every_tier(bits, block):
    weight = normal(19, 300) + 0.5
    weight[3] = -np.abs(weight[3])
    rows, columns = (np.exp(normal(size, seed=1) / 2) for size in weight.shape)
    results = []
    for tier in _kernels.tiers():
        given = (tier, *stored(weight), bits)
        *blocks, sums = _kernels.quantize_with_zero_points(
            *given, rows, columns, columns, SPANS[bits], block
        )
        results.append([*blocks, sums, _kernels.compare(*given, block, rows, columns, *blocks)])
    for other in results[1:]:
        assert all(map(np.array_equal, other, results[0]))
    codes, scales, zero_points, *sums = results[0]
    found = unpack(codes, scales.view(np.float16), bits, pack(zero_points, bits))[:, :300]
    wanted = weight * columns * rows[:, None]

    # The usual way: the block's range, with 0 in it, spread over every code.
    blocks, top = np.pad(wanted, [(0, 0), (0, -300 % block)]).reshape(-1, block), 2**bits - 1
    low, high = (end(blocks, 1, keepdims=True, initial=0) for end in (np.min, np.max))
    step = (high - low) / top
    zero = np.round(-low / step)
    plain = ((np.clip(np.round(blocks / step) + zero, 0, top) - zero) * step).reshape(19, -1)
    root = np.sqrt(columns)
    assert error(found * root, wanted * root) < error(plain[:, :300] * root, wanted * root)
    lost = found / columns / rows[:, None] - weight
    expected = [np.square(lost).sum(), np.square(weight).sum()]
    np.testing.assert_allclose(sums, [expected, expected], rtol=1e-3)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_bad_value_gets_an_infinite_scale_with_zero_points_too(tier, value):
    weight, ones = normal(2, 32), np.ones(32, np.float32)
    weight[0], weight[1, 20] = 0, value
    given = (tier, *stored(weight), 4, ones[:2], ones, ones, SPANS[4], 16)
    scales = _kernels.quantize_with_zero_points(*given)[1].view(np.float16)
    assert np.argwhere(~np.isfinite(scales)).tolist() == [[1, 1]]


def test_wrong_sizes_are_refused(tier):
    with pytest.raises(ValueError, match="importance must have 64 values"):
        quantized(tier, normal(4, 64), importance=np.ones(63, np.float32))
    with pytest.raises(ValueError, match="float32, float16 or bfloat16"):
        quantized(tier, np.ones((4, 64)))
