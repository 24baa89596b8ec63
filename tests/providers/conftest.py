"""These tests run with onnxruntime-openvino in place of onnxruntime: `nox -s test-openvino`."""

import os
from pathlib import Path

import pytest
from provider_models import Llama
from typer.testing import CliRunner

from modelkiln.cli.run import COMMANDS
from modelkiln.contract.command import make_app
from modelkiln.export import export


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def model():
    return Llama()


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    return model.save(tmp_path_factory.mktemp("llama") / "checkpoint")


@pytest.fixture(scope="session")
def standard(checkpoint):
    return export(checkpoint, checkpoint.with_name("standard"), dialect="standard").path


@pytest.fixture(scope="session")
def fused(checkpoint):
    return export(checkpoint, checkpoint.with_name("fused")).path


@pytest.fixture
def run():
    """`modelkiln run`, in this process."""

    def invoke(*arguments):
        result = CliRunner().invoke(make_app("", COMMANDS), list(map(str, arguments)))
        assert result.exit_code == 0, (result.output, result.exception)
        return result

    return invoke


@pytest.fixture(scope="session")
def gpu_build():
    """The folder that onnxruntime-gpu is installed in."""
    return Path(os.environ["ONNXRUNTIME_GPU"])
