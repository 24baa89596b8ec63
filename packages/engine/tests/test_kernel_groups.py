"""Zero points, fp32 scales and each size of block, against NumPy's unpack-and-multiply."""

import numpy as np
import pytest
from kernel_groups import Grouped
from kernel_plans import Plan, assert_close, assert_same, every_runner, make_rows
from kernel_reference import ZERO_POINTS, Matrix, clear_of_ties, round_to_int8

from modelkiln.engine import _native
from modelkiln.engine.plan import Blocks
from modelkiln.engine.runners import abi

pytestmark = every_runner

FORMS = [
    Blocks(16),
    Blocks(16, "fp32", True),
    Blocks(32, "fp16", True),
    Blocks(32, "fp32"),
    Blocks(64, "fp32", True),
    Blocks(128),
    Blocks(256, "fp16", True),
]
# Inputs, outputs and rows. Many rows take more than 576 inputs in pieces.
SHAPES = [(8, 7, 3), (96, 7, 3), (100, 7, 23), (576, 7, 19), (1100, 33, 19)]
every_storage = pytest.mark.parametrize("storage", ZERO_POINTS)
every_form = pytest.mark.parametrize("blocks", FORMS, ids=lambda form: "-".join(map(str, form)))


@every_storage
@every_form
def test_linears_match_numpy_and_give_a_row_the_same_bits_in_any_batch(runner, storage, blocks):
    rng, group = np.random.default_rng(0), min(blocks.size, 32)
    for inputs, outputs, count in SHAPES:
        matrix, plan = Grouped.random(rng, storage, blocks, outputs, inputs), Plan()
        a, weight = plan.inputs(inputs, 40)[0], matrix.stored_in(plan)
        both = [
            plan.add("linear", outputs, a=a, weight=weight, int8_input=i) for i in (False, True)
        ]
        plan.add("concat", 2 * outputs, a=both[0], b=both[1])
        session = plan.open(runner, max_rows=count, threads=1)
        x, fence = clear_of_ties(rng, count, inputs, group), np.full((count, 40), np.nan)

        together = session.apply(x, fence)

        assert_close(
            together, np.hstack([y @ matrix.values.T for y in (x, round_to_int8(x, group))])
        )
        for few in (1, 7):
            assert_same(runner, session.apply(x[-few:], fence[-few:]), together[-few:])


@every_storage
@every_form
def test_a_table_gives_its_rows_exactly(runner, storage, blocks):
    table, plan = Grouped.random(np.random.default_rng(0), storage, blocks, 40, 300), Plan()
    plan.add("embed", 300, weight=table.stored_in(plan))

    found = plan.open(runner, threads=1).step(make_rows(40, token=np.arange(40))).logits

    np.testing.assert_array_equal(found, table.values.astype(np.float32))


@every_storage
@pytest.mark.parametrize("size", [16, 128])
def test_extreme_codes_and_zero_points_give_the_exact_sum(runner, storage, size):
    columns, top = 256, 2 * ZERO_POINTS[storage] - 1
    patterns = [np.arange(columns) // run % 2 for run in (1, 2, 4, 16)]
    bits = np.tile([np.ones(columns, int), np.zeros(columns, int), *patterns], (3, 1))
    scales = np.ones((len(bits), columns // size), np.float16)
    zeros = np.repeat([0, top, 1], 6)[:, None] * scales.astype(int)
    matrix, plan = Grouped(storage, Blocks(size, "fp16", True), bits * top, scales, zeros), Plan()
    (a,) = plan.inputs(columns)
    plan.add("linear", len(bits), a=a, weight=matrix.stored_in(plan), int8_input=True)
    session, x = plan.open(runner, threads=1), 254 * bits - 127

    for rows in (1, 7, 18):
        np.testing.assert_array_equal(session.apply(x[:rows]), x[:rows] @ matrix.values.T)


def test_unknown_blocks_are_refused_before_any_step(runner):
    rng = np.random.default_rng(0)
    wide, zero_points = 1 << 16, 1 << 17
    cases = [("q4", bits) for bits in (8, 48, 512, -32, wide, 32 | 1 << 18)] + [("fp16", 64)]
    for storage, bits in [*cases, ("q4", 32 | wide | zero_points)]:
        plan = Plan()
        plan.add("embed", 64, weight=plan.matrix(Matrix.random(rng, storage, 32, 64)))
        fields = list(abi.OP.unpack(abi.pack_op(plan.ops[0])))
        fields[4] = bits
        problem = "blocks are unknown" if (storage, bits) in cases else "outside the weights"
        with pytest.raises(_native.Failure, match=problem):
            runner.session(abi.OP.pack(*fields), [64], plan.weights, (0, 0, 64), 1, 1, 0, 1)
