"""One cluster for all the tests. Ray is imported only once its variables are set."""

import os
import tempfile
from pathlib import Path

import pytest
import ray_cluster


@pytest.fixture(scope="session", autouse=True)
def _variables():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        for name, value in ray_cluster.VARIABLES.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def cluster(_variables, tmp_path_factory):
    # Not under pytest's folder: a Unix socket's path must be short.
    with (
        tempfile.TemporaryDirectory(prefix="ray") as folder,
        ray_cluster.running(Path(folder), hidden=tmp_path_factory.getbasetemp()) as cluster,
    ):
        yield cluster
