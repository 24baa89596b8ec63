"""`native pack --install`, from the engine's project to the engine that is installed."""

import shutil
from pathlib import Path

import pytest

from modelkiln.engine.runners.choice import own_folder

ENGINE = Path(__file__).parents[1] / "packages/engine"


@pytest.mark.torch
def test_an_installed_engine_takes_the_installed_payload(modelkiln, chat_engine, tmp_path):
    """The wheel's own tiers stand for a build of the project, which would take a minute."""
    project = tmp_path / "checkout"
    shutil.copytree(ENGINE, project, ignore=shutil.ignore_patterns("build", "dist", "tests"))
    shutil.copytree(own_folder(), project / "build/runners")
    generate = ("generate", chat_engine, "w1 w2", "--max-tokens=8", "--runner=cpu")
    expected = modelkiln.json(*generate)

    modelkiln("native", "pack", project, "--variant=cpu", "--install")
    shutil.rmtree(project)
    assert modelkiln.json(*generate) == expected
    (library,) = modelkiln.cache.glob("unpacked/*/cpu/libmodelkiln_runner.so")
    unpacked = library.stat().st_ino
    runners = modelkiln.json("doctor")["runners"]
    first = next(runner for runner in runners if runner["name"] == "cpu")
    assert first["usable"] and Path(first["detail"]).is_relative_to(modelkiln.cache)
    assert library.stat().st_ino == unpacked
