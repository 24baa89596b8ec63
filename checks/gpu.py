"""Building a GPU runner, and testing it as far as the machine's devices allow."""

import json
import os
import shutil
from pathlib import Path

import nox

from checks.programs import stdout
from checks.repository import ROOT

# Each GPU back end's variable for architectures, and what is compiled where there is no device.
# AMD's two have waves of 64 and of 32.
GPU_TARGETS = {
    "cuda": ("MODELKILN_CUDA_ARCHITECTURES", "7.5+PTX"),
    "rocm": ("MODELKILN_AMDGPU_TARGETS", "gfx90a,gfx1030"),
}
GPU_KERNEL_TESTS = (
    "packages/engine/tests/test_kernel_*.py",
    "packages/engine/tests/test_runner_checks.py",
    "packages/engine/tests/test_runner_device.py",
    "tests/gpu/test_trial.py",
)
GPU_MODEL_TESTS = (
    "tests/gpu/test_library.py",
    "tests/gpu/test_engines.py",
    "tests/test_parity.py",
    "tests/test_vision.py::test_a_chat_about_several_images_is_that_of_transformers",
)
# Intel's driver for CPUs compiles a kernel in a third of the time without these passes of LLVM.
QUICK_JIT = (
    "-optimize-regalloc=false -enable-misched=false -disable-machine-sink -disable-machine-cse "
    "-disable-machine-licm -disable-block-placement -disable-branch-fold -disable-copyprop "
    "-disable-peephole -disable-cgp -disable-post-ra -disable-postra-machine-licm "
    "-disable-tail-duplicate -disable-early-taildup -disable-lsr"
)


def test_gpu_runner(session: nox.Session, backend: str, work: Path) -> str:
    """Returns how far the tests went."""
    session.env.update(MODELKILN_CACHE=str(work / "cache"), OMP_NUM_THREADS="1")
    session.env.update(MODELKILN_RUNNER=None, MODELKILN_RUNNER_PATH=None)
    if backend == "oneapi":
        _prepare_sycl(session, work)
    # The vendor's driver is asked, so a runner that overlooks a device fails its tests.
    listed = json.loads(stdout(session, "modelkiln", "doctor", "--json"))["devices"]
    findings = [one for one in listed if one["name"] == backend]
    devices = [one["detail"] for one in findings if one["usable"]]
    stand_in = backend == "oneapi" and not any(":gpu" in device for device in devices)
    if os.getenv("NOX_REQUIRE_GPU") and (stand_in or not devices):
        session.error(f"NOX_REQUIRE_GPU is set, but {backend} has no GPU. {findings[0]['detail']}")
    if backend in GPU_TARGETS:
        variable, few = GPU_TARGETS[backend]
        own = "native" if backend == "cuda" else ",".join(sorted(set(devices)))
        session.env[variable] = os.getenv(variable) or (own if devices else few)
    elif not devices:
        session.error(f"SYCL has no device. {findings[0]['detail']}")
    runners = _install_gpu_runner(session, backend)
    session.env["MODELKILN_RUNNER"] = backend
    if not devices:
        session.warn(f"{backend} has no device, so no kernel will run. {findings[0]['detail']}")
        session.run("pytest", "tests/gpu/test_library.py", *session.posargs)
        return "COMPILED AND LOADED ONLY. There is no device, and no kernel has run."

    session.warn(f"{backend} has a device, so the full suite will run: {'; '.join(devices)}")
    # A payload's files are hashed at each load, so most tests take the build itself.
    session.env["MODELKILN_RUNNER_PATH"] = str(runners)
    kernels = [
        path.relative_to(ROOT) for name in GPU_KERNEL_TESTS for path in sorted(ROOT.glob(name))
    ]
    if not stand_in:
        session.run("pytest", *kernels, *GPU_MODEL_TESTS, *session.posargs)
        return f"RAN THE FULL SUITE ON ITS HARDWARE: {'; '.join(devices)}"
    # Parity on published models would take a stand-in many minutes. One answers in tests/gpu.
    small = [f"--deselect=tests/test_parity.py::test_{name}" for name in ("gpt2", "smollm2")]
    for size, others in (("32", [*GPU_MODEL_TESTS, *small]), ("64", [])):
        session.env["MODELKILN_SUB_GROUP_SIZE"] = size
        session.run("pytest", *kernels, *others, *session.posargs)
    return f"RAN ON A STAND-IN, at sub-group sizes 32 and 64: {'; '.join(devices)}"


def _install_gpu_runner(session: nox.Session, backend: str) -> Path:
    """As a user would, but from a copy, which leaves the checkout's build/ as it is."""
    project = session.cache_dir.resolve() / "runners" / backend
    shutil.rmtree(project / "csrc", ignore_errors=True)
    shutil.copytree(ROOT / "packages/engine/csrc", project / "csrc")
    shutil.copy2(ROOT / "packages/engine/build.toml", project)
    session.run("invoke", f"build.{backend}", "--project", project)
    return project / "build/runners"


def _prepare_sycl(session: nox.Session, work: Path) -> None:
    """conda-forge's CPU driver needs its own libstdc++. The processes share compiled kernels."""
    root = session.env.get("ONEAPI_ROOT") or os.getenv("ONEAPI_ROOT", "")
    if root and (library := Path(root, "lib/libstdc++.so.6")).exists():
        (work / library.name).symlink_to(library.resolve())
        folders = filter(None, (str(work), os.getenv("LD_LIBRARY_PATH")))
        session.env["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    session.env.update(SYCL_CACHE_PERSISTENT="1", SYCL_CACHE_DIR=str(work / "kernels"))
    session.env["CL_CONFIG_LLVM_OPTIONS"] = QUICK_JIT
    # A load that a GPU would refuse as misaligned then stops the CPU device too.
    session.env["MODELKILN_ONEAPI_DEFS"] = "-DCMAKE_CXX_FLAGS=-DMODELKILN_CHECK_ALIGNMENT"
