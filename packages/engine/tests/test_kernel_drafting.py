"""The operations that a draft model adds."""

import numpy as np
import pytest
from kernel_plans import Plan, assert_close, every_runner, make_rows
from kernel_reference import normal

from modelkiln.engine import _native
from modelkiln.engine.runners.abi import WANT_HIDDEN, WANT_LOGITS

pytestmark = every_runner


def test_concat_puts_two_views_side_by_side(runner):
    x, plan = normal(np.random.default_rng(0), 3, 50), Plan()
    a, _, b = plan.inputs(13, 4, 33)
    plan.add("concat", 46, a=b, b=a)

    np.testing.assert_array_equal(plan.open(runner).apply(x), np.hstack([x[:, 17:], x[:, :13]]))


@pytest.mark.parametrize(("width", "k"), [(1, 1), (33, 33), (70, 5), (1000, 64), (16_700, 9)])
def test_top_k_gives_the_likeliest_columns_and_their_probabilities(runner, width, k):
    x, plan = 3 * normal(np.random.default_rng(0), 4, width), Plan()
    x[1], x[2], x[3, 1:] = np.sort(x[1]), x[2].round(), -np.inf
    x = x.astype(np.float32).astype(np.float64)
    plan.add("top_k", 2 * k, a=plan.inputs(3, width, 40)[1])

    found = plan.open(runner).apply(np.full((4, 3), 99), x, np.full((4, 40), 99))

    order = np.argsort(-x, axis=1, kind="stable")[:, :k]
    chances = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(found[:, k:], order)
    assert_close(found[:, :k], np.take_along_axis(chances, order, axis=1))


def test_wrong_widths_are_refused(runner):
    for kind, width, problem in [
        ("concat", 139, "wrong width"),
        *(("top_k", width, "values to keep") for width in (3, 130, 142)),
    ]:
        plan = Plan()
        (a,) = plan.inputs(70)
        plan.add(kind, width, a=a, b=a)
        with pytest.raises(_native.Failure, match=problem):
            plan.open(runner)


def test_a_row_that_wants_only_earlier_taps_still_gets_them(runner):
    x, plan = normal(np.random.default_rng(0), 3, 8), Plan()
    (a,) = plan.inputs(8)
    plan.add("tap", a=a)
    plan.add("select")
    plan.add("add", 8, a=a, b=a)
    wants = [WANT_HIDDEN, WANT_HIDDEN | WANT_LOGITS, WANT_HIDDEN]

    found = plan.open(runner).step(make_rows(3, hidden=np.arange(3), wants=wants), hidden_in=x)

    np.testing.assert_array_equal(found.hidden, x)
    np.testing.assert_array_equal(found.logits, 2 * x[1:2])
