import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln import nativebuild

SAMPLE = Path(__file__).parent / "sample"
TOOLKIT_VARIABLES = ("CUDA", "CMAKE_", "NVCC_", "ROCM_", "HIP", "AMDGPU_", "GPU_TARGETS", "ONEAPI_")


@pytest.fixture(scope="session", autouse=True)
def plain_environment():
    """Builds follow none of the caller's settings, and leave the caller's compiler cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(TOOLKIT_VARIABLES)]:
            patch.delenv(name)
        patch.setenv("MODELKILN_COMPILER_CACHE", "none")
        yield


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "my kernels é")


@pytest.fixture
def edit(project):
    """Replace text in the project's build.toml. With one argument, append it."""

    def edit(old, new=None):
        path = project / "build.toml"
        text = path.read_text()
        assert new is None or old in text
        path.write_text(f"{text}\n{old}\n" if new is None else text.replace(old, new))

    return edit


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The sample's folder of variants, with every tier. Tests leave it unchanged."""
    project = shutil.copytree(SAMPLE, tmp_path_factory.mktemp("built") / "sample")
    return nativebuild.build(project, skip=["aarch64"])


@pytest.fixture
def command():
    def command(*arguments):
        words = [sys.executable, "-m", "modelkiln.nativebuild", *map(str, arguments)]
        return subprocess.run(words, capture_output=True, text=True)

    return command
