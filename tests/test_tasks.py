"""tasks.py, run by invoke on small projects. tests/toolchains has its GPU builds."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln.contract import Bundle

ROOT = Path(__file__).parents[1]
HERE = f"linux-{os.uname().machine}"


@pytest.fixture
def invoke(modelkiln):
    def invoke(*arguments, status=0, **settings):
        words = [sys.executable, "-m", "invoke", "--search-root", ROOT, *arguments]
        done = subprocess.run(
            words,
            cwd=modelkiln.folder,
            env=modelkiln.environment | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return invoke


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT / "packages/nativebuild/tests/sample", tmp_path / "my kernels")


def test_each_stage_of_a_recipe_has_a_task(invoke, modelkiln):
    tasks = json.loads(invoke("--list=model", "--list-format=json").stdout)["tasks"]
    usage = " ".join(modelkiln("make", "--help").stdout.split()).replace("- ", "-")
    stages = usage.partition("Where to stop: ")[2].partition(".")[0].split(", ")
    assert sorted(task["name"] for task in tasks) == sorted(stages)


@pytest.mark.torch
def test_model_tasks_stop_at_their_stage(invoke, chat_model, tmp_path):
    (tmp_path / "my recipe.toml").write_text(f"model = '{chat_model}'\noutput = 'out'\n")
    invoke("model.export", "--recipe", "my recipe.toml")
    assert list(Bundle(tmp_path / "out").parts["model"]) == ["fp32"]
    invoke("model.all", "--recipe", "my recipe.toml")
    assert list(Bundle(tmp_path / "out").parts["model"]) == ["q4"]


def test_build_cpu_and_dist(invoke, project):
    invoke("build.cpu", "--variant=cpu", "--project", project)
    assert [path.parent.name for path in project.glob("build/*/*/variant.json")] == ["cpu"]
    invoke("dist", "--project", project, MODELKILN_VARIANTS="cpu")
    assert [path.name for path in project.glob(f"dist/{HERE}/*.gz")] == ["sample-dot-cpu.tar.gz"]


def test_a_task_fails_as_its_command_does(invoke, project):
    assert (
        "cuda" in invoke("build.cuda", "--project", project, status=2).stderr.partition("error")[2]
    )
