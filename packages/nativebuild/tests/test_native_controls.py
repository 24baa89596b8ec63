"""What the flags and variables make of the plan, and how they are refused. Nothing is compiled."""

import json
import os
import platform
import shlex

import pytest
from typer.testing import CliRunner

from modelkiln import nativebuild
from modelkiln.contract import InputError, ToolError, UnsupportedError
from modelkiln.contract.command import make_app
from modelkiln.nativebuild import build, commands
from modelkiln.nativebuild.inventory import toolkit_reports
from modelkiln.nativebuild.toolkits import cuda, oneapi, rocm

WIDER = "cpu_avx2" if platform.machine() == "x86_64" else "cpu_dotprod"
OLD_NVCC = """case "$*" in
  --version) echo "Cuda compilation tools, release 11.4, V11.4.48";;
  --list-gpu-code) echo sm_52 sm_75 sm_86;;
  *sm_90*) echo "nvcc fatal   : Unsupported gpu architecture"; exit 1;;
esac"""


def invoke(*arguments):
    return CliRunner().invoke(make_app("", commands.COMMANDS), list(map(str, arguments)))


def plan(project, *flags):
    done = invoke("build", project, "--dry-run", *flags)
    assert done.exit_code == 0, done.output
    assert not (project / "build").exists()
    return done.stdout


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def matrix(project, edit, tmp_path, monkeypatch):
    """A project for every back end, on a machine with no GPU toolkit."""
    edit('["cpu"]', '["cpu", "cuda", "rocm", "xpu"]')
    for backend, name in (("cuda", "gpu.cu"), ("rocm", "gpu.cu"), ("xpu", "sycl.cpp")):
        (project / name).touch()
        edit(f'[kernel.{backend}]\nbackend = "{backend}"\ndepends = []\nsrc = ["{name}"]')
    for module in (cuda, rocm, oneapi):
        monkeypatch.setattr(module, "USUAL_ROOT", tmp_path / "absent")
    (tmp_path / "bin").mkdir()
    for name in ("c++", "bash", "env"):
        found = (f"{folder}/{name}" for folder in os.get_exec_path())
        (tmp_path / "bin" / name).symlink_to(next(filter(os.path.exists, found)))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return project


def test_the_public_names():
    assert nativebuild.__all__ == ["build", "generate", "init", "pack"]
    assert list(commands.COMMANDS) == ["init", "generate", "build", "pack", "list"]


@pytest.mark.parametrize(
    ("flag", "variable", "value", "expected"),
    [
        ("--variant", "MODELKILN_VARIANTS", f"{WIDER},cpu", f"variants: {WIDER}, cpu\n"),
        ("--cpu-target", "MODELKILN_CPU_TARGET", WIDER, f"variants: {WIDER}\n"),
        ("--cpu-defs", "MODELKILN_CPU_DEFS", "-DA=1", "variants: cpu\n"),
        ("--cpu-defs", "MODELKILN_CPU_DEFS", "-DA:BOOL=1 -D 'B=x y'", "-DA=1 '-DB=x y'\n"),
        ("--jobs", "MODELKILN_JOBS", "37", "jobs: 37\n"),
        ("--jobs", "CMAKE_BUILD_PARALLEL_LEVEL", "37", "jobs: 37\n"),
        ("--compiler-cache", "MODELKILN_COMPILER_CACHE", "/usr/bin/env", "LAUNCHER=/usr/bin/env"),
    ],
)
def test_a_flag_and_its_variable_agree(project, monkeypatch, flag, variable, value, expected):
    assert expected not in plan(project)
    assert expected in plan(project, flag, value)
    monkeypatch.setenv(variable, value)
    assert expected in plan(project)


def test_a_flag_wins_over_its_variable(project, monkeypatch):
    monkeypatch.setenv("MODELKILN_CPU_TARGET", WIDER)
    assert "variants: cpu\n" in plan(project, "--cpu-target", "cpu")


def test_missing_toolkits_are_skipped_aloud(matrix, monkeypatch):
    monkeypatch.setenv("AMDGPU_TARGETS", "gfx90a")  # perhaps meant for some other build
    text = plan(matrix)
    for name, setting in (("cuda", "CUDACXX"), ("rocm", "ROCM_PATH"), ("oneapi", "ONEAPI_ROOT")):
        assert setting in text.partition(f"Skipping {name}: ")[2].partition("\n")[0]
    assert "Skipping cuda" not in plan(matrix, "--skip", "cuda")
    monkeypatch.setenv("MODELKILN_SKIP", "cuda, rocm")
    monkeypatch.setenv("MODELKILN_ROCM_DEFS", "-DA=1")
    text = plan(matrix)
    assert "Skipping cuda" not in text
    assert "MODELKILN_ROCM_DEFS has no effect" in text
    reports = {report.backend: report for report in toolkit_reports()}
    assert reports["cpu"].found
    assert not reports["oneapi"].found
    assert "no icpx" in reports["oneapi"].reason


def test_list_says_what_could_be_built(matrix):
    rows = json.loads(invoke("list", matrix, "--json").stdout)
    here = {row["name"]: row for row in rows if row["machine"] == platform.machine()}
    assert here[WIDER]["state"] == "not built"
    assert here["cuda"]["state"] == "unavailable"
    assert "no nvcc" in here["cuda"]["detail"]
    assert len(invoke("list", matrix).stdout.splitlines()) == len(rows) + 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"variants": ["cuda"]}, ToolError, "--variant needs cuda. There is no nvcc"),
        ({"variants": ["xpu"]}, ToolError, "--variant needs oneapi. There is no icpx"),
        ({"variants": ["metal"]}, UnsupportedError, "metal"),
        ({"amdgpu_targets": ["gfx90a"]}, ToolError, "--amdgpu-targets needs rocm"),
        ({"skip": ["cpu"]}, ToolError, "(?s)No variant can be built.*Skipping cuda"),
        ({"skip": "cpu cuda rocm oneapi"}, InputError, "Nothing is left"),
        ({"skip": ["rocn"]}, InputError, "Did you mean 'rocm'"),
        ({"skip": ["cuda"], "variants": ["cuda_v13"]}, InputError, "--skip leaves it out"),
        ({"skip": ["cuda"], "cuda_architectures": ["8.6"]}, InputError, "has no effect"),
        ({"cpu_target": "avx2"}, InputError, "not a CPU tier. Did you mean 'cpu_avx2'"),
        ({"cpu_target": "cpu,cpu_avx"}, InputError, "takes one tier"),
        ({"variants": ["cpu", WIDER], "defs": {"cpu": "-DA=1"}}, InputError, "one CPU tier"),
        ({"defs": {"cpu": ["-O2"]}}, InputError, "where -DNAME=VALUE is expected"),
        ({"defs": {"cpu": ["-DA='"]}}, InputError, "not quoted"),
        ({"defs": {"gpu": ["-DA=1"]}}, InputError, "defs has 'gpu'"),
        ({"defs": {"cuda": ["-DCMAKE_CUDA_COMPILER=x"]}}, InputError, "Set CUDACXX"),
        (
            {"defs": {"rocm": ["-DAMDGPU_TARGETS=gfx906"]}, "amdgpu_targets": ["gfx908"]},
            InputError,
            "clash",
        ),
        ({"compiler_cache": "cache-that-is-not"}, InputError, "not a program"),
    ],
)
def test_bad_controls_are_refused_before_any_work(matrix, arguments, error, message):
    with pytest.raises(error, match=message):
        build(matrix, **arguments)
    assert not (matrix / "build").exists()


def test_an_nvcc_that_is_too_old(matrix, edit, tmp_path, monkeypatch):
    nvcc = script(tmp_path / "old cuda/bin/nvcc", OLD_NVCC)
    monkeypatch.setenv("CUDACXX", nvcc)
    monkeypatch.setenv("CMAKE_CUDA_ARCHITECTURES", "86;90-real")
    with pytest.raises(ToolError) as error:
        build(matrix)
    for part in ("CMAKE_CUDA_ARCHITECTURES", "nvcc 11.4", nvcc, "9.0 (it is too old", "CUDACXX"):
        assert part in str(error.value)
    with pytest.raises(InputError, match="'sm86', which is not a CUDA architecture"):
        build(matrix, cuda_architectures="sm86")
    with pytest.raises(UnsupportedError, match=r"cuda_v13 was asked for.* builds cuda_v11"):
        build(matrix, variants=["cuda_v13"])
    edit('[general.cuda]\nminver = "12.0"')
    assert f"Skipping cuda: nvcc 11.4 ({nvcc}) is too old: general.cuda.minver" in plan(matrix)
    edit('minver = "12.0"', 'maxver = "11.2"')
    with pytest.raises(ToolError, match=r"too new: general\.cuda\.maxver"):
        build(matrix, variants=["cuda"])
    assert not (matrix / "build").exists()


@pytest.mark.parametrize("variable", ["CUDACXX", "CUDA_LIB_DIR", "CUDART_LIB_DIR", "ROCM_PATH"])
def test_a_variable_that_leads_nowhere_is_not_passed_over(matrix, tmp_path, monkeypatch, variable):
    script(tmp_path / "bin/nvcc", OLD_NVCC)
    monkeypatch.setenv(variable, str(tmp_path / "nowhere"))
    with pytest.raises(ToolError, match=f"{variable} is .*nowhere"):
        build(matrix, variants=["rocm" if variable == "ROCM_PATH" else "cuda"])


def test_cxx_never_stands_in_for_a_missing_icpx(matrix, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "c++")
    monkeypatch.setenv("ONEAPI_ROOT", str(tmp_path / "mkl only"))
    assert f"Skipping oneapi: ONEAPI_ROOT is {tmp_path}/mkl only, which has no icpx" in plan(matrix)
    script(tmp_path / "mkl only/setvars.sh", f"echo {shlex.quote('no licence')}; return 3")
    with pytest.raises(ToolError, match=r"setvars\.sh failed:\nno licence"):
        build(matrix, variants=["oneapi"])


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        ("86", "8.6+PTX"),
        ("86-real", "8.6"),
        ("sm_90a", "9.0a"),
        ("compute_100", "10.0+PTX"),
        ("120f-real", "12.0f"),
        ("12.0+PTX", "12.0+PTX"),
        ("7.5", "7.5"),
    ],
)
def test_spellings_of_cuda_architectures(entry, meaning):
    assert cuda.spelled(entry, "") == meaning
