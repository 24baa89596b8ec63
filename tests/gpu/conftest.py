"""The runner that `nox -s test-cuda`, `test-rocm` or `test-oneapi` has built and installed.

MODELKILN_RUNNER names its back end, and MODELKILN_CACHE holds its payload. Nothing is skipped.
"""

import os

import pytest
from end_to_end import Modelkiln

from modelkiln.engine.runners.choice import candidates, load_runner


@pytest.fixture(scope="session")
def backend():
    return os.environ["MODELKILN_RUNNER"]


@pytest.fixture(scope="session")
def installed(backend):
    (found,) = (one for one in candidates() if one.payload and one.variant.backend == backend)
    found.payload.unpack()
    return found.variant


@pytest.fixture(scope="session")
def device(backend):
    return load_runner(backend).device()


@pytest.fixture
def modelkiln(tmp_path):
    """With the installed payload, and no variable that names a runner."""
    command = Modelkiln(tmp_path)
    command.environment["MODELKILN_CACHE"] = os.environ["MODELKILN_CACHE"]
    return command
