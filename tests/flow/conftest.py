"""The libraries, built as their users would build them."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/quantized-ops"


def build_with_cmake(project, folder):
    """Returns the installed package. Nothing is written beside the project's sources."""
    from modelkiln.nativebuild import generate

    source = shutil.copytree(project, folder / "source", ignore=shutil.ignore_patterns("build"))
    generate(source, ops_id="flow")
    scripts, tree = Path(sysconfig.get_path("scripts")), folder / "tree"
    tools = f"-DCMAKE_MAKE_PROGRAM={scripts / 'ninja'}", f"-DPython_EXECUTABLE={scripts / 'python'}"
    for arguments in (
        ("-S", source, "-B", tree, "-GNinja", "-DMODELKILN_BACKENDS=cpu", *tools),
        ("--build", tree),
        ("--install", tree, "--prefix", folder / "installed"),
    ):
        done = subprocess.run([scripts / "cmake", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return next((folder / "installed").glob("tvm-ffi*"))


@pytest.fixture(scope="session")
def quantized_ops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized-ops")
    yield build_with_cmake(EXAMPLE, folder)
    shutil.rmtree(folder)


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The current folder, which is removed whether the test passes or not."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def command(work):
    """Runs a `modelkiln` command in this process, as starting one would import torch again."""
    from typer.testing import CliRunner

    from modelkiln.contract import progress
    from modelkiln.contract.command import make_app
    from modelkiln.engine.commands import COMMANDS as ENGINE
    from modelkiln.quantize.commands import COMMANDS as QUANTIZE

    app = make_app("modelkiln", ENGINE | QUANTIZE)

    def run(*arguments, status=0):
        progress.warn.cache_clear()
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
