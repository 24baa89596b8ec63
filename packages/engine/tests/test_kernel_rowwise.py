"""The operations that treat each row alone, and the ways in and out of a plan."""

from dataclasses import replace

import numpy as np
import pytest
from kernel_plans import Plan, assert_close, every_runner, make_rows, make_samplers, split
from kernel_reference import (
    ACTIVATIONS,
    STORAGES,
    Matrix,
    layer_norm,
    normal,
    rms_norm,
    rotary_tables,
    rotate,
    scaled,
    sigmoid,
)

from modelkiln.engine.plan import View
from modelkiln.engine.runners.abi import NONE, WANT_HIDDEN, WANT_LOGITS

pytestmark = every_runner


def embedding_plan(matrix):
    plan = Plan()
    plan.add("embed", matrix.values.shape[1], weight=plan.matrix(matrix))
    return plan


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("width", [1, 8, 32, 100])
def test_embed_gives_the_stored_row_exactly(runner, storage, width):
    rng = np.random.default_rng(width)
    matrix, tokens = Matrix.random(rng, storage, 70, width), rng.permutation(140) % 70

    outputs = embedding_plan(matrix).open(runner).step(make_rows(140, token=tokens))

    np.testing.assert_array_equal(outputs.logits, matrix.values[tokens])


@pytest.mark.parametrize("bits", [(0x400, 0x7C00), (0, 0x400)], ids=["normal", "subnormal"])
def test_every_finite_half_is_widened_exactly(runner, bits):
    halves = np.arange(*bits, dtype=np.uint16).view(np.float16)
    matrix = Matrix.of_floats("fp16", np.r_[halves, -halves].reshape(64, -1))

    outputs = embedding_plan(matrix).open(runner).step(make_rows(64, token=np.arange(64)))

    np.testing.assert_array_equal(outputs.logits, matrix.values)


def test_rows_may_bring_embeddings_in_place_of_tokens(runner):
    rng = np.random.default_rng(0)
    matrix, brought = Matrix.random(rng, "q4", 5, 41), normal(rng, 3, 41)
    rows = make_rows(5, token=[4, NONE, NONE, 0, NONE], embedding=[NONE, 2, 0, NONE, 2])

    outputs = embedding_plan(matrix).open(runner).step(rows, embeddings=brought)

    expected = [matrix.values[4], brought[2], brought[0], matrix.values[0], brought[2]]
    np.testing.assert_array_equal(outputs.logits, expected)


def test_the_scale_of_a_table_does_not_apply_to_embeddings_that_rows_bring(runner):
    rng, plan = np.random.default_rng(0), Plan()
    matrix, brought = Matrix.random(rng, "q8", 5, 41), normal(rng, 1, 41)
    plan.add("embed", 41, weight=plan.matrix(matrix), scale=-4)
    rows = make_rows(2, token=[3, NONE], embedding=[NONE, 0])

    outputs = plan.open(runner).step(rows, embeddings=brought)

    np.testing.assert_array_equal(outputs.logits, [-4 * matrix.values[3], brought[0]])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_learned_position_is_the_stored_row_exactly(runner, storage):
    rng, plan = np.random.default_rng(0), Plan()
    matrix, positions = Matrix.random(rng, storage, 70, 41), rng.integers(70, size=(220, 3))
    plan.add("position", 41, weight=plan.matrix(matrix))

    outputs = plan.open(runner).step(make_rows(220, position=positions))

    np.testing.assert_array_equal(outputs.logits, matrix.values[positions[:, 0]])


def test_rows_may_bring_hidden_states_beside_tokens(runner):
    rng = np.random.default_rng(0)
    matrix, brought = Matrix.random(rng, "fp16", 5, 41), normal(rng, 3, 41)
    tokens, lines = [4, 1, 1, 0], [2, 0, 1, 2]
    plan = embedding_plan(matrix)
    plan.add("add", 41, a=plan.ops[0].out, b=plan.inputs(41)[0])

    outputs = plan.open(runner).step(make_rows(4, token=tokens, hidden=lines), hidden_in=brought)

    assert_close(outputs.logits, matrix.values[tokens] + brought[lines], 1e-7)


@pytest.mark.parametrize("width", [1, 15, 32, 101])
def test_add_multiply_and_sigmoid(runner, width):
    x, y = 4 * normal(np.random.default_rng(width), 2, 170, width)
    for kind, expected in (("add", x + y), ("multiply", x * y), ("sigmoid", sigmoid(x))):
        plan = Plan()
        a, b = plan.inputs(width, width)
        plan.add(kind, width, a=a, b=None if kind == "sigmoid" else b)
        assert_close(plan.open(runner).apply(x, y), expected, 3e-7)


def test_sigmoid_is_accurate_in_its_tails_and_saturates(runner):
    x = np.r_[np.arange(-80, 80, 0.125), -np.inf, -3e38, -1e3, -89, 89, 1e3, 3e38, np.inf, np.nan]
    plan = Plan()
    plan.add("sigmoid", len(x), a=plan.inputs(len(x))[0])

    (actual,) = plan.open(runner, max_rows=1).apply(x[None])

    np.testing.assert_allclose(actual[:-1], sigmoid(x[:-1]), rtol=1e-5, atol=1e-37)
    assert np.isnan(actual[-1])


def mapped(runner, x, **settings):
    plan = Plan()
    plan.add("map", len(x), a=plan.inputs(len(x))[0], **settings)
    return plan.open(runner, max_rows=1).apply(x[None])[0]


SWEEP = np.r_[np.arange(-12, 12, 2.0**-7), np.outer([-1, 1], 2.0 ** np.arange(-60, 127)).ravel()]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_accurate_everywhere(runner, activation):
    actual = mapped(runner, np.r_[SWEEP, np.nan], activation=activation)

    # A gate of 1e-38 counts as none, whatever it multiplies.
    error = np.abs(actual[:-1] - ACTIVATIONS[activation](SWEEP))
    assert (error <= 3e-7 * np.abs(SWEEP)).all()
    assert (error[SWEEP < -6] < 1e-8 + 1e-38 * -SWEEP[SWEEP < -6]).all()
    assert np.isnan(actual[-1])


@pytest.mark.parametrize(("scale", "cap"), [(0.22, 0), (1, 1), (1 / 50, 50), (-0.5, -3)])
def test_a_scale_and_a_soft_cap_keep_the_precision_of_small_values(runner, scale, cap):
    x = np.r_[SWEEP, np.inf, -np.inf, np.nan]

    actual = mapped(runner, x, scale=scale, cap=cap)

    np.testing.assert_allclose(actual, scaled(x, scale, cap), rtol=4e-7, equal_nan=True)


@pytest.mark.parametrize(("group", "groups"), [(1, 5), (3, 7), (32, 1), (33, 2), (620, 1)])
@pytest.mark.parametrize("mean", [0, 800])
def test_layer_norm_of_each_group_with_a_residual(runner, group, groups, mean):
    """Taking the variance as a difference of two means would lose it all beside 800."""
    rng, width, plan = np.random.default_rng(group), group * groups, Plan()
    (weights, shifts), residual = normal(rng, 2, group), normal(rng, 30, width)
    x = mean + np.round(normal(rng, 30, width) * 64) / 64
    _, a, _, b = plan.inputs(1, width, 1, width)
    tensors = {"norm": plan.floats(weights), "shift": plan.floats(shifts)}
    plan.add("norm", width, a=a, b=b, epsilon=0.25, **tensors)
    fence = np.full((30, 1), np.nan)

    actual = plan.open(runner).apply(fence, x, fence, residual)

    # fp32 holds a mean near 800 to 3e-5.
    assert_close(actual, layer_norm(x, weights, shifts, 0.25) + residual, 5e-5 if mean else 1e-6)


@pytest.mark.parametrize(
    ("group", "groups"), [(1, 5), (3, 7), (16, 4), (20, 3), (32, 1), (33, 2), (100, 1), (620, 1)]
)
def test_norm_of_each_group(runner, group, groups):
    rng, width, epsilon = np.random.default_rng(group), group * groups, 2.0**-10
    weights, x = normal(rng, group), normal(rng, 30, width)
    x *= 2.0 ** rng.integers(-8, 20, size=(30, groups)).repeat(group, axis=1)
    x[0] = 0
    plan = Plan()
    _, a, _ = plan.inputs(1, width, 1)
    plan.add("norm", width, a=a, norm=plan.floats(weights), epsilon=epsilon)
    fence = np.full((30, 1), np.nan)

    actual = plan.open(runner).apply(fence, x, fence)

    assert_close(actual, rms_norm(x, weights, epsilon), 1e-6)


@pytest.mark.parametrize("order", ["apart", "chained", "overwritten input", "overwritten output"])
def test_neighbouring_norms_keep_their_order(runner, order):
    """A GPU runner gives two of them one launch, where it may."""
    rng, plan = np.random.default_rng(0), Plan()
    wide, narrow, x = normal(rng, 600), normal(rng, 20), normal(rng, 3, 600)
    (a,) = plan.inputs(600)
    b = plan.add("add", 600, a=a, b=a)
    first = plan.add("norm", 600, a=a, norm=plan.floats(wide), epsilon=0.25)
    source = first if order == "chained" else b
    second = plan.add("norm", 600, a=source, norm=plan.floats(narrow), epsilon=0.25)
    if order.startswith("overwritten"):
        second = a if order == "overwritten input" else first
        plan.ops[-1] = replace(plan.ops[-1], out=second)
    plan.add("concat", 1200, a=first, b=second)

    actual = plan.open(runner).apply(x)

    y = rms_norm(x, wide, 0.25)
    z = rms_norm(y if order == "chained" else 2 * x, narrow, 0.25)
    assert_close(actual, np.hstack([z if order == "overwritten output" else y, z]), 1e-6)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(
    ("head_size", "pairs", "axis_ends"),
    [
        (2, 1, (1, 1)),
        (64, 32, (32, 32)),
        (256, 128, (128, 128)),
        (38, 19, (19, 19)),
        (80, 10, (10, 10)),
        (7, 3, (3, 3)),
        (128, 64, (16, 40)),
        (33, 9, (2, 9)),
        (16, 8, (0, 0)),
    ],
    ids=str,
)
def test_rotary(runner, interleaved, head_size, pairs, axis_ends):
    rng, width = np.random.default_rng(head_size), 3 * head_size
    cosines, sines = rotary_tables(50, pairs)
    x, positions = normal(rng, 24, width), rng.integers(50, size=(24, 3))
    positions[:2] = [[0], [49]]
    plan = Plan()
    _, a = plan.inputs(1, width)
    tables = {"weight": plan.floats(cosines), "bias": plan.floats(sines), "axis_ends": axis_ends}
    plan.add("rotary", width, a=a, head_size=head_size, interleaved=interleaved, **tables)

    actual = plan.open(runner).apply(np.full((24, 1), np.nan), x, position=positions)

    axes = np.repeat([0, 1, 2], np.diff([0, *axis_ends, pairs]))
    angles = (table[positions[:, axes], np.arange(pairs)] for table in (cosines, sines))
    assert_close(actual, rotate(x, head_size, *angles, interleaved), 3e-7)


@pytest.mark.parametrize("select", [False, True], ids=["all rows", "selected rows"])
def test_outputs_follow_the_rows_that_want_them(runner, select):
    x = normal(np.random.default_rng(0), 9, 45)
    plan = Plan()
    (a,) = plan.inputs(45)
    plan.add("tap", a=split(a, 3, 10)[1])
    doubled = plan.add("add", 45, a=a, b=a)
    if select:
        plan.add("select")
    plan.add("tap", a=doubled)
    tripled = plan.add("add", 45, a=a, b=doubled)
    session = plan.open(runner, View(tripled.buffer, 0, 40))
    both = WANT_LOGITS | WANT_HIDDEN
    wants = [0, WANT_HIDDEN, 0, both, WANT_LOGITS, 0, 0, both, 0]
    sampler = [NONE, NONE, 0, 0, NONE, NONE, 0, NONE, NONE]
    rows = make_rows(9, hidden=np.arange(9), wants=wants, sampler=sampler)

    outputs = session.step(rows, hidden_in=x, samplers=make_samplers(1, temperature=0))

    assert_close(outputs.logits, 3 * x[[3, 4, 7], :40], 1e-7)
    np.testing.assert_array_equal(outputs.hidden, np.hstack([x[:, 3:13], 2 * x])[[1, 3, 7]])
    assert outputs.tokens == x[[2, 3, 6], :40].argmax(axis=1).tolist()


def test_a_second_selection_drops_the_rows_that_wanted_only_hidden_states(runner):
    x, plan = normal(np.random.default_rng(0), 8, 300), Plan()
    (a,) = plan.inputs(300)
    squared = plan.add("multiply", 300, a=a, b=a)
    plan.add("select")
    plan.add("tap", a=squared)
    doubled = plan.add("add", 300, a=a, b=a)
    plan.add("select")
    plan.add("concat", 600, a=doubled, b=squared)
    wants = [0, WANT_HIDDEN, WANT_LOGITS, 0, WANT_HIDDEN, WANT_LOGITS, WANT_LOGITS, 0]

    outputs = plan.open(runner).step(make_rows(8, hidden=np.arange(8), wants=wants), hidden_in=x)

    assert_close(outputs.hidden, x[[1, 4]] ** 2, 1e-7)
    assert_close(outputs.logits, np.hstack([2 * x, x**2])[[2, 5, 6]], 1e-7)


def test_a_step_may_have_no_rows_or_want_nothing(runner):
    plan = Plan()
    (a,) = plan.inputs(8)
    plan.add("select")
    plan.add("linear", 8, a=a, weight=plan.matrix(Matrix.of_floats("fp32", np.eye(8))))
    session, x = plan.open(runner), normal(np.random.default_rng(0), 3, 8)

    assert session.step(make_rows(0)).tokens == []
    assert session.apply(x, wants=0).size == 0
    np.testing.assert_array_equal(session.apply(x), x)


def test_a_step_adds_to_the_time_of_each_operation_and_of_sampling(runner):
    plan = Plan()
    plan.add("sigmoid", 4000, a=plan.inputs(4000)[0])
    rows, seconds = make_rows(1, hidden=0, wants=0, sampler=0), np.ones(3)
    given = {"samplers": make_samplers(1), "hidden_in": np.zeros(4000, np.float32)}

    plan.open(runner).native.step(rows, np.zeros(1, np.int32), seconds=seconds, **given)

    assert (seconds > 1).all()
