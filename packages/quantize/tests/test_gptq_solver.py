"""The rounding of one matrix, and the choice of formats, against plain NumPy."""

import itertools

import numpy as np
import pytest
from gptq_graphs import correlated
from quantize_graphs import normal

from modelkiln.quantize import _kernels
from modelkiln.quantize.gptq import solver
from modelkiln.quantize.gptq.budget import choose
from modelkiln.quantize.gptq.solver import Feedback, damped

FORMATS = [(4, 16, False), (4, 32, True), (4, 256, True), (8, 64, True), (8, 32, False)]


def moments(columns):
    inputs = correlated(500, columns, 1)
    return damped(inputs.T @ inputs)


def loss(errors, products):
    return np.sum(errors.astype(np.float64) @ products * errors)


def test_with_one_scale_it_is_the_published_algorithm(monkeypatch):
    monkeypatch.setitem(solver.LEVELS, (4, True), np.float32([-8]))
    weights, products = normal(11, 96), moments(96)
    found = Feedback(products, 32).round(weights, 4, True).values(96)

    power = products.diagonal().reshape(3, 32)
    order = np.concatenate([32 * b + np.argsort(-power[b]) for b in np.argsort(-power.mean(1))])
    inverse = np.linalg.inv(products[np.ix_(order, order)].astype(np.float64))
    left = weights[:, order].astype(np.float64)
    for j in range(96):
        if j % 32 == 0:
            block = left[:, j : j + 32]
            scales = block[range(11), np.abs(block).argmax(1)] / -8
        rounded = np.clip(np.round(left[:, j] / scales), -8, 7) * scales
        left -= np.outer(left[:, j] - rounded, inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    np.testing.assert_allclose(found[:, order], left, atol=1e-3)


@pytest.mark.parametrize(("bits", "block", "symmetric"), FORMATS)
def test_the_loss_is_true_and_far_below_that_without_feedback(bits, block, symmetric):
    weights, products = normal(13, 300), moments(300)  # neither fills its last lane or block
    blocks = Feedback(products, block).round(weights, bits, symmetric)
    alone = Feedback(np.diag(products.diagonal()), block).round(weights, bits, symmetric)
    assert blocks.codes.max() < 2**bits
    assert (blocks.zero_points == 2 ** (bits - 1)).all() == symmetric
    assert blocks.loss == pytest.approx(loss(weights - blocks.values(300), products), rel=0.01)
    assert blocks.loss < 0.7 * loss(weights - alone.values(300), products)


def test_the_scale_search_pays(monkeypatch):
    feedback, weights = Feedback(moments(96), 32), normal(64, 96)
    searched = feedback.round(weights, 4, True).loss
    monkeypatch.setitem(solver.LEVELS, (4, True), np.float32([-8]))
    assert searched < 0.85 * feedback.round(weights, 4, True).loss


def test_rescaled_feedback_is_that_of_the_rescaled_inputs():
    weights, products, scales = normal(9, 64), moments(64), np.exp(normal(64) / 2)
    feedback = Feedback(products, 32)
    feedback.rescale(scales)
    blocks = feedback.round(weights * scales, 4, True)
    assert blocks.loss == pytest.approx(loss(weights - blocks.values(64) / scales, products), 1e-3)


@pytest.mark.parametrize(("bits", "block", "symmetric"), FORMATS)
def test_every_tier_gives_the_same_bytes(bits, block, symmetric, monkeypatch):
    feedback, found = Feedback(moments(80), block), set()
    for tier in _kernels.tiers():
        monkeypatch.setattr(solver, "_TIER", tier)
        arrays = feedback.round(normal(13, 80), bits, symmetric).arrays()
        found.add(b"".join(array.tobytes() for array in arrays.values()))
    assert len(found) == 1


@pytest.mark.parametrize("symmetric", [True, False])
def test_zero_rows_and_dead_inputs(symmetric):
    weights = normal(4, 64)
    weights[1], weights[2] = 0, np.abs(weights[2])
    blocks = Feedback(damped(np.zeros((64, 64), np.float32)), 32).round(weights, 4, symmetric)
    assert not blocks.values(64)[1].any()
    np.testing.assert_allclose(blocks.values(64), weights, atol=0.4)


@pytest.mark.parametrize("spare", [0, 40, 150, 10**12])
def test_the_choice_of_formats_is_the_best_of_all(spare):
    random = np.random.default_rng(0)
    sizes = random.integers(10, 90, (5, 4))
    errors, budget = random.random((5, 4)) / sizes, sizes.min(1).sum() + spare
    every = itertools.product(range(4), repeat=5)
    fitting = [picks for picks in every if sizes[range(5), picks].sum() <= budget]
    best = min(fitting, key=lambda picks: errors[range(5), picks].sum())
    assert choose(errors, sizes, budget) == list(best)
