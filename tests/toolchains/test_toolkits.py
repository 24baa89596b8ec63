"""Discovery, architectures and clashes, as the real compilers answer them."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from toolchain_example import EXAMPLE, copy_example, cuda_code, variant_of

from modelkiln.contract import InputError, ToolError
from modelkiln.nativebuild import build, jobs
from modelkiln.nativebuild.commands import build as build_command
from modelkiln.nativebuild.inventory import built_variants
from modelkiln.nativebuild.toolkits import cuda, oneapi, rocm

SMALL = """
[general]
name = "small"
backends = ["cpu", "cuda"]

[kernel.cpu]
backend = "cpu"
depends = []
src = ["cpu.cpp"]

[kernel.gpu]
backend = "cuda"
depends = []
src = ["gpu.cu"]
cuda-capabilities = ["6.1", "8.0"]
"""
EXPORT = 'extern "C" __attribute__((visibility("default"))) int value() {{ return {}; }}\n'
HOST_ONLY = "__global__ void kernel() {{}}\n#ifndef __CUDA_ARCH__\n" + EXPORT + "#endif\n"


@pytest.fixture
def plan(capsys):
    def plan(**flags):
        build_command(EXAMPLE, dry_run=True, **flags)
        return capsys.readouterr().out

    return plan


def architectures(text):
    return re.search(r"  architectures: (.*)", text)[1].split(", ")


def test_with_no_list_the_default_is_cut_to_nvcc_and_stated(plan):
    known = subprocess.check_output([cuda.find().compiler, "--list-gpu-code"], text=True).split()
    kept = [one for one in cuda.DEFAULTS if f"sm_{one.replace('.', '')}" in known]
    text = plan(variant=["cuda"])
    assert architectures(text) == [*kept[:-1], f"{kept[-1]}+PTX"]
    assert f"Building cuda for the default {', '.join(kept)}+PTX" in text
    cut = re.search(r"Leaving out what nvcc .* cannot build: (.*)", text)[1]
    assert all(one in cut for one in set(cuda.DEFAULTS) - set(kept))
    assert len(architectures(plan(variant=["cuda"], cuda_architectures=["all"]))) == len(known)


def test_the_default_amd_targets_are_cut_aloud(plan):
    text = plan(variant=["rocm"])
    kept = architectures(text)
    assert {"gfx906:xnack-", "gfx90a:xnack+", "gfx1030"} <= set(kept)
    cut = "".join(re.findall(r"Leaving out what ROCm .* cannot build: (.*)", text))
    assert all((one in kept) != (one in cut) for one in rocm.DEFAULTS)


@pytest.mark.parametrize(
    ("variable", "value", "backend", "expected"),
    [
        ("MODELKILN_CUDA_ARCHITECTURES", "8.0 9.0a", "cuda", ["8.0", "9.0a"]),
        ("CMAKE_CUDA_ARCHITECTURES", "80-real;90", "cuda", ["8.0", "9.0+PTX"]),
        ("CUDAARCHS", "89-real", "cuda", ["8.9"]),
        ("MODELKILN_CUDA_DEFS", "-DCMAKE_CUDA_ARCHITECTURES=87-real", "cuda", ["8.7"]),
        ("MODELKILN_AMDGPU_TARGETS", "gfx908", "rocm", ["gfx908"]),
        ("AMDGPU_TARGETS", "gfx906:xnack+;gfx1030", "rocm", ["gfx906:xnack+", "gfx1030"]),
    ],
)
def test_variables_name_architectures(plan, monkeypatch, variable, value, backend, expected):
    monkeypatch.setenv(variable, value)
    assert architectures(plan(variant=[backend])) == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"cuda_architectures": "8.6,3.5"},
            ToolError,
            r"--cuda-arch.*nvcc \d.*3\.5 \(it is too new",
        ),
        ({"cuda_architectures": "99.0"}, ToolError, r"--cuda-arch.*nvcc \d.*99\.0 \(it is too old"),
        ({"cuda_architectures": "8.0a"}, ToolError, r"8\.0a \(it has "),
        ({"amdgpu_targets": "gfx906,gfx9999"}, ToolError, r"--amdgpu-targets.*ROCm \d.*gfx9999"),
        ({"amdgpu_targets": "gfx1030:xnack+"}, ToolError, "no such target"),
        ({"amdgpu_targets": "gfx90a,gfx90a:xnack-"}, InputError, "one library cannot hold"),
    ],
)
def test_a_named_architecture_is_never_dropped(tmp_path, arguments, error, message):
    project = copy_example(tmp_path)
    with pytest.raises(error, match=message):
        build(project, **arguments)
    assert not (project / "build").exists()


def test_a_host_compiler_that_nvcc_refuses(tmp_path, monkeypatch):
    project, icpx = copy_example(tmp_path), oneapi.find().compiler
    monkeypatch.setenv("CXX", icpx)  # as activating conda's oneAPI does
    with pytest.raises(ToolError) as error:
        build(project)
    for part in (cuda.find().compiler, f"{icpx} (from CXX)", "unsupported", "Set CUDAHOSTCXX"):
        assert part in str(error.value)
    assert not (project / "build").exists()


def test_nvcc_is_found_in_order(plan, tmp_path, monkeypatch):
    real = cuda.find()
    for name in ("named", "usual", "path"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin/nvcc").write_text(f'#!/bin/sh\nexec {real.compiler} "$@"\n')
        (tmp_path / name / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDACXX", str(tmp_path / "named/bin/nvcc"))
    monkeypatch.setattr(cuda, "USUAL_ROOT", tmp_path / "usual")
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"), prepend=os.pathsep)
    assert cuda.find().compiler == str(tmp_path / "named/bin/nvcc")
    monkeypatch.delenv("CUDACXX")
    assert cuda.find().compiler == str(tmp_path / "usual/bin/nvcc")
    shutil.rmtree(tmp_path / "usual")
    assert cuda.find().compiler == str(tmp_path / "path/bin/nvcc")
    assert cuda.find().runtime_dirs == real.runtime_dirs

    for name, folder in (("CUDA_LIB_DIR", "path"), ("CUDART_LIB_DIR", "named")):
        monkeypatch.setenv(name, str(tmp_path / folder))
        with pytest.raises(ToolError, match=f"{name} is .* which has no libcudart"):
            cuda.find()
        for library in real.runtime_dirs[0].glob("libcudart.so*"):
            (tmp_path / folder / library.name).symlink_to(library)
    assert f"RUNTIME_DIRS={tmp_path}/named;{tmp_path}/path" in plan(variant=["cuda"])


def test_setvars_is_read(tmp_path, monkeypatch):
    """A tree laid out as by Intel's installer, around the real compiler."""
    real = Path(oneapi.find().compiler).parents[1]
    for part in ("compiler/2025.9", "tbb/latest"):
        (tmp_path / part).parent.mkdir()
    (tmp_path / "compiler/2025.9").symlink_to(real)
    (tmp_path / "tbb/latest").mkdir()
    (tmp_path / "tbb/latest/libtbb.so.12").touch()
    (tmp_path / "setvars.sh").write_text(
        f'[ "$1" = --force ] || return 3\necho ":: initializing"\n'
        f"export PATH={tmp_path}/compiler/2025.9/bin:$PATH LD_LIBRARY_PATH={tmp_path}/tbb/latest\n"
    )
    monkeypatch.setenv("ONEAPI_ROOT", str(tmp_path))
    found = oneapi.find()
    assert found.compiler == str(tmp_path / "compiler/2025.9/bin/icpx")
    assert found.runtime_dirs == (real.resolve() / "lib", tmp_path / "tbb/latest")
    assert set(found.environment) == {"PATH", "LD_LIBRARY_PATH"}


def test_two_cpus_and_4_gb_hold_even_if_nvcc_is_told_to_take_all(plan, monkeypatch):
    monkeypatch.setattr(jobs, "cpu_budget", lambda _: 2)
    monkeypatch.setattr(jobs, "_memory_limits", lambda _: [4 << 30])
    assert plan(variant=["cuda"]).startswith("jobs: 2\n")
    monkeypatch.setenv("CUDAFLAGS", "--threads 0")
    assert plan(variant=["cuda"]).startswith("jobs: 1, nvcc threads: 2\n")


def test_a_named_architecture_is_built_as_named_and_alike_in_any_folder(tmp_path):
    libraries = set()
    for project in (tmp_path / "a", tmp_path / "longer"):
        project.mkdir()
        (project / "build.toml").write_text(SMALL)
        (project / "cpu.cpp").touch()
        (project / "gpu.cu").write_text(HOST_ONLY.format("sizeof(__FILE__)"))
        build(project, variants=["cuda"], cuda_architectures=["8.6+PTX"], compiler_cache="none")
        library = variant_of(project, "cuda")[1]
        assert cuda_code(library) == {"sm_86", "compute_86"}  # the kernel lists only 8.0
        libraries.add(library.read_bytes())
    assert len(libraries) == 1


def test_one_back_end_fails_or_is_rebuilt_apart_from_the_others(tmp_path, monkeypatch, caplog):
    assert shutil.which("ccache"), "This test needs ccache."
    project = tmp_path / "small é"
    project.mkdir()
    late = '[kernel.late]\nbackend = "cuda"\ndepends = []\nsrc = ["gpu.cu"]\ncuda-minver = "99.0"\n'
    (project / "build.toml").write_text(f'{SMALL}{late}cuda-capabilities = ["9.0"]\n')
    (project / "cpu.cpp").write_text(EXPORT.format(1))
    (project / "gpu.cu").write_text(HOST_ONLY.format("undeclared"))
    monkeypatch.setenv("CUDAFLAGS", "--threads 0")  # and the budget's own --threads follows it
    with pytest.raises(
        ToolError, match=r"(?s)Building cuda_v\d+ failed.*nvcc.*undeclared.*: cpu\."
    ):
        build(project, cpu_target="cpu")
    assert [one.name for one in built_variants(project)] == ["cpu"]
    assert "6.1 (it is too new" in caplog.text

    (project / "cpu.cpp").write_text(EXPORT.format(2))
    for value in (3, 4):  # nvcc preprocesses both alike, and ccache must still tell them apart
        (project / "gpu.cu").write_text(HOST_ONLY.format(value))
        build(project, variants=["cuda"])
        library = variant_of(project, "cuda")[1]
        assert ctypes.CDLL(shutil.copy(library, tmp_path / f"{value}.so")).value() == value
    assert cuda_code(library) == {"sm_80"}
    assert ctypes.CDLL(str(variant_of(project, "cpu")[1])).value() == 1
    assert "variants/cpu was built from older sources" in caplog.text
