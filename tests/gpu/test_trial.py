"""The device that the kernel tests ran on. With none this fails, whatever they skip."""

import os

from modelkiln.engine.runners import trial
from modelkiln.engine.runners.choice import load_runner


def test_there_is_a_device_and_it_passes_the_check(backend, device):
    assert 0 < device.free_bytes <= device.total_bytes
    assert device.wave == int(os.getenv("MODELKILN_SUB_GROUP_SIZE", device.wave))
    assert trial.disagreement(load_runner(backend), load_runner("auto")) is None
