"""A damaged file is read or is refused by name: no crash, no hang and no huge allocation."""

import pytest
from fuzz_companions import COMPANIONS
from fuzz_targets import TARGETS
from fuzz_trials import Trial
from hypothesis import Phase, given, settings, strategies

SEEDS = 500
# A smaller seed is no simpler an edit, so there is nothing to shrink.
SETTINGS = settings(max_examples=40, derandomize=True, deadline=None, phases=[Phase.generate])

pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")  # in a damaged pickle


@pytest.mark.parametrize("name", TARGETS | COMPANIONS)
def test_damage_is_refused_by_name(name, tmp_path):
    trial, refused = Trial(name, tmp_path, TARGETS | COMPANIONS), set()

    @settings(SETTINGS)
    @given(strategies.integers(0, SEEDS - 1))
    def check(seed):
        refused.add(trial.refuses(trial.damage(trial.sample, seed)))

    check()
    assert True in refused or name == "tool-calls"  # any text is an answer
