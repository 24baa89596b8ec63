import os
import shutil
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--real-models", action="store_true", help="no stand-ins and no swaps")


@pytest.fixture(scope="module")
def givens(tmp_path_factory):
    """By whether their models are the published ones."""
    from docs_givens import Givens

    folder = tmp_path_factory.mktemp("given")
    yield {real: Givens(folder / str(real), real) for real in (False, True)}
    shutil.rmtree(folder)


@pytest.fixture
def home(tmp_path, monkeypatch, request):
    """A folder to work in, with this environment active and an empty cache."""
    for name in [name for name in os.environ if name.startswith("MODELKILN_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cores = sorted(os.sched_getaffinity(0))
    if not request.config.getoption("--real-models", False):  # more threads would mostly spin
        os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    yield tmp_path
    os.sched_setaffinity(0, cores)
