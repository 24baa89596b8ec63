"""Whatever a runner's checks accept, it runs within its memory. The rest gets a reason."""

from collections import Counter

import numpy as np
import pytest
from sanitized_cases import damaged, run_case, valid_case
from tier_driver import DriverDied

from modelkiln.engine import _native
from modelkiln.engine.runners import abi

MUTANTS_EACH = 25
MOST_BYTES = 1 << 30  # the sanitizer itself keeps up to a quarter of this


def status_of(runner, case, threads):
    try:
        run_case(runner, case, threads)
    except _native.Failure as failure:
        return failure.args[0]
    finally:
        runner.destroy_sessions()
    return 0


def test_damaged_plans_adapters_and_steps(runner, pytestconfig):
    first, statuses = pytestconfig.getoption("first_seed"), Counter()
    for seed in range(first, first + pytestconfig.getoption("mutants")):
        rng = np.random.default_rng(seed)
        valid, changes = valid_case(rng), "no change"
        try:
            run_case(runner, valid, 1 + seed % 3)
            for _ in range(MUTANTS_EACH):
                case, changes = damaged(rng, valid)
                statuses[status_of(runner, case, 1)] += 1
                assert runner.peak_bytes() < MOST_BYTES
        except (AssertionError, DriverDied, _native.Failure) as error:
            pytest.fail(f"With --first-seed={seed} --mutants=1, {changes}: {error}", pytrace=False)

    print(f"{statuses[0]} of {statuses.total()} ran")
    assert statuses.keys() <= {0, abi.INVALID, abi.NO_MEMORY, abi.NOT_FINITE}
    assert min(statuses[0], statuses[abi.INVALID]) > statuses.total() / 10


def test_a_buffer_takes_no_more_memory_than_its_views_need(runner):
    """As declared, each would take 256 GiB."""
    case = valid_case(np.random.default_rng(0))
    run_case(runner, case, 1)
    expected, case["logits"] = case["logits"], np.zeros_like(case["logits"])
    case["widths"] = np.full(4096, 1 << 24, np.int32)
    case["settings"]["max_rows"] = 4096

    run_case(runner, case, 1)

    assert expected.any()
    np.testing.assert_array_equal(case["logits"], expected)
