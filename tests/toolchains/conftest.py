"""The example project, built with the real nvcc, HIP compiler and icpx.

A toolkit that is missing fails these tests. They skip nothing.
"""

import os
from pathlib import Path

import pytest
from toolchain_example import AMD_TARGETS, CUDA_ARCHITECTURES, copy_example

from modelkiln import nativebuild
from modelkiln.nativebuild.inventory import toolkit_reports


@pytest.fixture(scope="session", autouse=True)
def own_compiler_cache(tmp_path_factory):
    """Where ccache is installed, every compiler runs through it, and it starts empty."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CCACHE_DIR", str(tmp_path_factory.mktemp("ccache")))
        yield


@pytest.fixture(scope="session")
def oneapi_root():
    report = next(report for report in toolkit_reports() if report.backend == "oneapi")
    assert report.found, report.reason
    return Path(os.environ.get("ONEAPI_ROOT") or Path(report.compiler).parents[1])


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """A built copy of examples/kernels: CPU tiers, cuda, rocm, oneapi. Leave it unchanged."""
    project = copy_example(tmp_path_factory.mktemp("example"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "g++")  # which must not displace icpx
        nativebuild.build(
            project,
            skip=["aarch64"],
            cuda_architectures=CUDA_ARCHITECTURES,
            amdgpu_targets=AMD_TARGETS,
            defs={"oneapi": ["-DCMAKE_CXX_FLAGS=-g"]},
        )
    return project
