"""Linears against float64 products of the numbers that the weights stand for."""

import itertools

import numpy as np
import pytest
from kernel_plans import Plan, assert_close, assert_same, assert_same_bits, every_runner
from kernel_reference import (
    ACTIVATIONS,
    ARITHMETICS,
    ZERO_POINTS,
    Matrix,
    clear_of_ties,
    gate_order,
    layer_norm,
    normal,
    padded,
    rms_norm,
    round_to_int8,
    scaled,
)

pytestmark = every_runner
every_arithmetic = pytest.mark.parametrize(
    ("storage", "int8"), ARITHMETICS.values(), ids=ARITHMETICS
)

# Inputs, outputs, and the rows of each step. The edges are: blocks of 32 inputs; float pieces of
# 128 inputs and int8 pieces of 576; panels of 32 outputs; tiles of 2 to 8 rows; streaming, which
# ends at 4 to 16 rows; groups of 128 rows. A GPU streams up to 8 rows, 4 at a time, and then has
# tiles of 64 rows by 64 outputs, in stages of 32 or 128 inputs.
SHAPES = [
    (1, 1, [1, 20]),
    (8, 7, [1, 2, 127, 128, 129, 260]),
    (31, 31, [1, 9]),
    (32, 32, range(1, 26)),
    (33, 33, [3, 17]),
    (96, 7, [1, 33]),
    (100, 7, [1, 5, 130]),
    (127, 63, [63]),
    (128, 64, [1, 17, 64]),
    (129, 100, [2, 18, 65]),
    (576, 7, [1, 17]),
    (620, 40, [1, 4, 19]),
    (1190, 7, [1, 17]),
]
# A GPU reads these in place, and applies the norm last. It streams them in rounds of 256 or 1,024
# inputs, which it shares among more blocks the fewer outputs there are.
ALIGNED_SHAPES = [
    (252, 7, [1, 4, 5, 9]),
    (1024, 7, [1, 9]),
    (1028, 65, [1, 8, 9]),
    (2300, 7, [1, 7]),
]
EXTRAS = ("norm", "bias", "gate", "residual")


def check_linear(runner, storage, int8, inputs, outputs, counts, extras=(), threads=2, **ending):
    rng = np.random.default_rng([inputs, outputs])
    offset, pool = ending.pop("offset", 3), ending.pop("pool", 260)
    gate, up = (Matrix.random(rng, storage, outputs, inputs) for _ in range(2))
    gate_bias, bias = normal(rng, 2, outputs) * ("bias" in extras)
    norm, epsilon, gated = normal(rng, inputs), 0.25, "gate" in extras
    shift, activation = (
        normal(rng, inputs),
        ending.pop("activation", "silu" if gated else "identity"),
    )

    plan = Plan()
    _, a, b, _ = plan.inputs(offset, inputs, outputs, 40)
    biases = padded(gate_order(gate_bias, bias) if gated else bias, 32)
    plan.add(
        "linear",
        outputs,
        a=a,
        b=b if "residual" in extras else None,
        weight=plan.matrix(gate.gating(up) if gated else up),
        bias=plan.floats(biases) if "bias" in extras else None,
        norm=plan.floats(norm) if "norm" in extras else None,
        shift=plan.floats(shift) if "shift" in extras else None,
        epsilon=epsilon,
        activation=activation,
        gated=gated,
        int8_input=int8,
        **ending,
    )
    session = plan.open(runner, max_rows=max(counts), threads=threads)

    def prepare(x):
        if "shift" in extras:
            return layer_norm(x, norm, shift, epsilon)
        return rms_norm(x, norm, epsilon) if "norm" in extras else x

    x, residual = clear_of_ties(rng, pool, inputs, prepare=prepare), normal(rng, pool, outputs)
    used = round_to_int8(prepare(x)) if int8 else prepare(x)
    expected = used @ up.values.T + bias
    if gated:
        expected *= ACTIVATIONS[activation](used @ gate.values.T + gate_bias)
    else:
        expected = ACTIVATIONS[activation](expected)
    expected = scaled(expected, **ending) + residual * ("residual" in extras)
    for count in counts:
        chosen = rng.permutation(pool)[:count]
        fence = np.full((count, 40), np.nan)  # what lies beside a view must not get in
        actual = session.apply(fence[:, :offset], x[chosen], residual[chosen], fence)
        assert_close(actual, expected[chosen])


@every_arithmetic
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{shape[0]}x{shape[1]}")
def test_linear_around_each_tile_edge(runner, storage, int8, shape):
    check_linear(runner, storage, int8, *shape)


@every_arithmetic
@pytest.mark.parametrize("shape", ALIGNED_SHAPES, ids=lambda shape: f"{shape[0]}x{shape[1]}")
def test_linear_of_whole_aligned_quads(runner, storage, int8, shape):
    for extras in ((), EXTRAS):
        check_linear(runner, storage, int8, *shape, extras, offset=4, pool=9)


@every_arithmetic
def test_linear_with_each_set_of_extras(runner, storage, int8):
    for size in range(1, len(EXTRAS) + 1):
        for extras in itertools.combinations(EXTRAS, size):
            check_linear(runner, storage, int8, 40, 37, [1, 5], extras, threads=1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("arithmetic", ["fp32", "q4-int8"])
def test_linear_with_a_layer_norm_and_each_ending(runner, arithmetic, activation):
    for gate, ending in itertools.product([(), ("gate",)], [{"scale": -0.3}, {"cap": 4}]):
        extras = ("norm", "shift", "bias", "residual", *gate)
        shape = (*ARITHMETICS[arithmetic], 40, 37, [1, 19])
        check_linear(runner, *shape, extras, activation=activation, **ending)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fusing_a_norm_and_a_map_into_a_linear_changes_no_bit(runner, activation):
    rng, plan = np.random.default_rng(0), Plan()
    (a,) = plan.inputs(45)
    weight = plan.matrix(Matrix.random(rng, "fp32", 37, 45))
    norm = {name: plan.floats(normal(rng, 45)) for name in ("norm", "shift")}
    ending = {"activation": activation, "scale": 0.7, "cap": 3}
    fused = plan.add("linear", 37, a=a, weight=weight, **norm, **ending)
    product = plan.add("linear", 37, a=plan.add("norm", 45, a=a, **norm), weight=weight)
    plan.add("map", 37, a=product, **ending)
    x = normal(rng, 9, 45)

    assert_same(runner, plan.open(runner, fused).apply(x), plan.open(runner).apply(x))


@every_arithmetic
@pytest.mark.parametrize("outputs", [7, 16, 17, 48])
def test_gated_linear_around_half_a_panel(runner, storage, int8, outputs):
    check_linear(runner, storage, int8, 36, outputs, [2, 131 if outputs == 7 else 19], EXTRAS)


@pytest.mark.parametrize("storage", ZERO_POINTS)
@pytest.mark.parametrize("rows", [1, 2, 3, 8, 23])
def test_extreme_integers_give_the_exact_sum(runner, storage, rows):
    """Multiplying pairs of bytes into 16 bits saturates on these."""
    columns, top = 640, 2 * ZERO_POINTS[storage] - 1
    rng = np.random.default_rng(rows)
    patterns = [np.arange(columns) // run % 2 for run in (1, 2, 4, 16)]
    bits = np.vstack([np.ones(columns, int), np.zeros(columns, int), *patterns])
    bits = np.vstack([bits, rng.integers(2, size=(27, columns))])
    matrix = Matrix.of_codes(storage, bits * top, np.ones((len(bits), columns // 32)))
    plan = Plan()
    (a,) = plan.inputs(columns)
    plan.add("linear", len(bits), a=a, weight=plan.matrix(matrix), int8_input=True)
    session = plan.open(runner)

    for first in range(0, 6, rows):
        x = 254 * bits[first : first + rows] - 127
        expected = x @ matrix.values.astype(np.int64).T
        assert np.abs(expected).max() < 2**24  # so fp32 holds it
        np.testing.assert_array_equal(session.apply(x), expected)


@pytest.mark.parametrize("storage", ZERO_POINTS)
def test_each_block_of_inputs_has_its_own_scale(runner, storage):
    rng = np.random.default_rng(0)
    sizes = np.repeat([2.0**60, 0, 1, 2.0**-60], 32)
    x = clear_of_ties(rng, 3, 128) * sizes
    zero = ZERO_POINTS[storage]
    identity = Matrix.of_codes(storage, zero - zero * np.eye(128), np.eye(4).repeat(32, 0) / -zero)
    plan = Plan()
    plan.add("linear", 128, a=plan.inputs(128)[0], weight=plan.matrix(identity), int8_input=True)

    actual = plan.open(runner).apply(x)

    assert not actual[:, sizes == 0].any()
    sizes[sizes == 0] = 1
    assert_close(actual / sizes, round_to_int8(x) / sizes)


@pytest.mark.parametrize("arithmetic", ["fp16", "q8", "q4", "q8-int8", "q4-int8"])
def test_subnormal_halves_are_not_flushed_to_zero(runner, arithmetic):
    rng, (storage, int8) = np.random.default_rng(0), ARITHMETICS[arithmetic]
    tiny = rng.integers(-1023, 1024, size=(32, 64)) * 2.0**-24
    if storage == "fp16":
        matrix = Matrix.of_floats(storage, tiny)
    else:
        codes = rng.integers(2 * ZERO_POINTS[storage], size=(32, 64))
        matrix = Matrix.of_codes(storage, codes, tiny[:, :2])
    plan = Plan()
    plan.add("linear", 32, a=plan.inputs(64)[0], weight=plan.matrix(matrix), int8_input=int8)
    session = plan.open(runner)

    for x in (clear_of_ties(rng, rows, 64) for rows in (1, 20)):
        assert_close(session.apply(x), (round_to_int8(x) if int8 else x) @ matrix.values.T)


@every_arithmetic
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_row_and_no_other(runner, storage, int8, poison):
    rng = np.random.default_rng(0)
    plan = Plan()
    weight = plan.matrix(Matrix.random(rng, storage, 7, 40))
    plan.add("linear", 7, a=plan.inputs(40)[0], weight=weight, int8_input=int8)
    session, x = plan.open(runner), normal(rng, 81, 40)
    clean = session.apply(x)
    x[np.arange(1, 81, 2), np.arange(40)] = poison

    spoilt = session.apply(x)

    assert not np.isfinite(spoilt[1::2]).any()
    assert_same_bits(spoilt[::2], clean[::2])
    few = session.apply(x[-8:])
    assert not np.isfinite(few[::2]).any()
    assert_same(runner, few[1::2], clean[-7::2])


@every_arithmetic
def test_a_linear_gives_a_row_the_same_bits_in_any_batch(runner, storage, int8):
    rng = np.random.default_rng(0)
    plan = Plan()
    weight, norm = plan.matrix(Matrix.random(rng, storage, 20, 600)), plan.floats(normal(rng, 600))
    plan.add("linear", 20, a=plan.inputs(600)[0], weight=weight, norm=norm, int8_input=int8)
    session, x = plan.open(runner), normal(rng, 39, 600)

    together = session.apply(x)

    pieces = np.split(x, np.cumsum([1, 2, 3, 4, 5, 9]))
    assert_same(runner, np.vstack([session.apply(piece) for piece in pieces]), together)


@pytest.mark.parametrize("arithmetic", ["fp16", "q4-int8"])
def test_a_long_linear_gives_the_same_bits_every_time(runner, arithmetic):
    """A GPU adds parts that finish in any order, and must be ready for the next step after it."""
    rng, plan, (storage, int8) = np.random.default_rng(0), Plan(), ARITHMETICS[arithmetic]
    weight = plan.matrix(Matrix.random(rng, storage, 7, 3100))
    plan.add("linear", 7, a=plan.inputs(3100)[0], weight=weight, int8_input=int8)
    session, steps = plan.open(runner, max_rows=9), [normal(rng, n, 3100) for n in (1, 9, 5)]

    first = [session.apply(x) for x in steps]

    for x, expected in zip(steps * 3, first * 3, strict=True):
        assert_same_bits(session.apply(x), expected)
