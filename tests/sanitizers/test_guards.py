"""With its checks taken out, a runner that steps just outside any of its memory is stopped.

So the other tests here would see an overrun, though the sanitizer knows nothing of mapped memory.
"""

import numpy as np
import pytest
from kernel_plans import PAGE, Plan, make_rows, make_samplers
from kernel_reference import Matrix
from tier_driver import Driver, DriverDied

WIDTH, TOKENS, PAGES = 32, 32, 2
GUARD_PAGE = "SEGV"
POISON = "use-after-poison|unknown-crash"  # the second, for an access that is partly allowed


def step(rows=1, logits=WIDTH, hidden_in=WIDTH, indices=(1,), samplers=1, **fields):
    """By default it uses the last of everything."""
    last = {"token": TOKENS - 1, "hidden": 0, "slot": PAGES * PAGE - 1, "context": PAGE}
    return {
        "rows": make_rows(rows, **last | {"sampler": 0} | fields),
        "indices": np.array(indices, np.int32),
        "samplers": make_samplers(samplers),
        "logits": np.zeros(rows * logits, np.float32),
        "hidden_in": np.ones(hidden_in, np.float32),
    }


# A step, the report that it gets, and the function that is caught.
OVERRUNS = {
    "past the weights": (step(token=TOKENS), GUARD_PAGE, "embed"),
    "before the weights": (step(token=-TOKENS), f"{GUARD_PAGE}|{POISON}", "embed"),
    "a write past the cache": (step(slot=PAGES * PAGE), GUARD_PAGE, "Sheet<.*>::write"),
    "a read past the cache": (step(indices=[PAGES]), GUARD_PAGE, "TileAttention"),
    "far before the cache": (step(indices=[-100]), GUARD_PAGE, "TileAttention"),
    "from one buffer into the next": (step(rows=2), POISON, "embed"),
    "past the hidden states": (step(hidden=1), GUARD_PAGE, "hidden_in"),
    "one float past the hidden states": (step(hidden_in=WIDTH - 1), POISON, "hidden_in"),
    "one float past the logits": (step(logits=WIDTH - 1), POISON, "copy_out"),
    "one index past the indices": (step(pages=1), POISON, "Attention"),
    "past the samplers": (step(sampler=1), f"{GUARD_PAGE}|{POISON}", "sample"),
}


@pytest.fixture
def unchecked(address_builds, target):
    plan = Plan()
    table = plan.matrix(Matrix.random(np.random.default_rng(0), "fp32", TOKENS, WIDTH))
    x = plan.add("embed", WIDTH, weight=table)
    plan.add("attention", WIDTH, a=x, b=x, c=plan.inputs(WIDTH)[0], head_size=WIDTH)
    driver = Driver(address_builds.driver(target, checks=False))
    yield plan.open(driver, max_rows=1, pages=PAGES, threads=1).native
    driver.destroy_sessions()
    driver.close()


@pytest.mark.parametrize("overrun", OVERRUNS)
def test_an_overrun_is_stopped(unchecked, overrun):
    bad, report, function = OVERRUNS[overrun]
    unchecked.step(**step())

    with pytest.raises(DriverDied, match=f"(?s)AddressSanitizer: ({report}).*{function}"):
        unchecked.step(**bad)
