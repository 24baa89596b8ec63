import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln import nativebuild

SAMPLE = Path(__file__).parent / "sample"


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
    return nativebuild.build(shutil.copytree(SAMPLE, tmp_path_factory.mktemp("built") / "sample"))


@pytest.fixture
def command():
    def command(*arguments):
        words = [sys.executable, "-m", "modelkiln.nativebuild", *map(str, arguments)]
        return subprocess.run(words, capture_output=True, text=True)

    return command
