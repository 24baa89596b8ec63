"""Each emulated CPU is as narrow as its tier, so passing on it shows that no more is needed."""

import itertools

import numpy as np
import pytest
from kernel_plans import Plan
from kernel_reference import Matrix
from tier_driver import Driver, DriverDied
from tier_targets import TARGETS, run

EMULATED = [target for target in TARGETS if target.way == "qemu"]
WIDER = {
    target: wider
    for target, wider in itertools.pairwise(EMULATED)
    if target.tier.machine == wider.tier.machine
}


@pytest.mark.parametrize("emulated", EMULATED, ids=lambda target: target.id)
def test_the_probe_finds_just_the_features_of_the_tier(builds, emulated):
    launcher = builds.launcher(emulated)
    probe = builds.library(emulated).parents[1] / "probe" / "libmodelkiln_probe.so"

    features = run(*launcher, "-p", probe).split()

    assert sorted(features) == sorted(emulated.tier.requires)


@pytest.mark.parametrize("emulated", WIDER, ids=lambda target: target.id)
def test_the_next_tier_up_meets_an_illegal_instruction(builds, emulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where qemu may leave a core file
    driver = Driver([*builds.launcher(emulated), builds.library(WIDER[emulated])])
    plan, matrix = Plan(), Matrix.random(np.random.default_rng(0), "q4", 32, 32)
    plan.add("linear", 32, a=plan.inputs(32)[0], weight=plan.matrix(matrix), int8_input=True)

    with pytest.raises(DriverDied, match="SIGILL"):
        plan.open(driver).apply(np.ones((4, 32)))
