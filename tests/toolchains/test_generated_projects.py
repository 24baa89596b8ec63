"""A generated project under plain CMake, which then has to find the toolkit and the devices."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import cmake
import ninja
import numpy as np
import pytest

from modelkiln.nativebuild import generate, init

CMAKE = Path(cmake.CMAKE_BIN_DIR) / "cmake"
MOCK_DRIVER = """extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? 8 : attribute == 76 ? 6 + 3 * device : -1;
  return 0;
}}"""
# Written for CUDA alone, with tvm-ffi's CUDA helpers, as kernels projects are.
CUDA_ONLY = """#include <cuda_fp16.h>
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>
__global__ void Fill(__half* out) { out[threadIdx.x] = __float2half(WHO); }
void Launch(void* out, void* stream) {
  tvm::ffi::CUDADeviceGuard guard(0);
  int count;
  TVM_FFI_CHECK_CUDA_ERROR(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
  Fill<<<count, 32, 0, static_cast<cudaStream_t>(stream)>>>(static_cast<__half*>(out));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(launch, Launch);
"""


def configure(root, *settings, succeeds=True):
    generate(root)
    words = [CMAKE, "-S", root, "-B", root / "build/tree", "-GNinja", *settings]
    words += [f"-DCMAKE_MAKE_PROGRAM={ninja.BIN_DIR}/ninja"]
    words += [f"-DPython_EXECUTABLE={sys.executable}"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return " ".join((done.stdout + done.stderr).split())


def install(root):
    subprocess.run([CMAKE, "--build", root / "build/tree"], check=True)
    subprocess.run([CMAKE, "--install", root / "build/tree", "--prefix", root / "out"], check=True)
    return root / "out"


def described(root):
    return json.loads(next(root.glob("build/tree/*/variant.json")).read_text())


def append(root, text):
    with (root / "build.toml").open("a") as file:
        file.write(f"{text}\n")


def test_cuda_capabilities_are_named_or_probed_or_the_stated_default(tmp_path, monkeypatch):
    init(tmp_path, name="a", backends=["cuda"], binding="c")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "the default is: 7.5, 8.0" in configure(tmp_path)
    assert described(tmp_path)["architectures"][-1] == "12.0+PTX"
    assert "no CUDA device" in configure(
        tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=native", succeeds=False
    )

    words = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(words, input=MOCK_DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    configure(tmp_path)
    assert described(tmp_path)["architectures"] == ["8.6", "8.9"]

    said = configure(tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=20;80", succeeds=False)
    assert "cannot compile for 2.0+PTX. Take it out of CMAKE_CUDA_ARCHITECTURES" in said
    append(tmp_path, 'cuda-capabilities = ["2.0", "8.0", "9.0a"]')
    said = configure(tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=75-real", succeeds=False)
    assert "7.5 is in CMAKE_CUDA_ARCHITECTURES, but no kernel" in said
    configure(tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=86-real,90-real")
    assert described(tmp_path)["architectures"] == ["8.6", "9.0a"]
    assert ctypes.CDLL(str(next(install(tmp_path).glob("variants/cuda_v*/liba.so")))).scale


def test_cuda_version_bounds(tmp_path):
    init(tmp_path, name="a", backends=["cuda"], binding="c")
    append(tmp_path, '[kernel.late]\nbackend = "cuda"\ndepends = []\nsrc = ["csrc/*.cu"]')
    append(tmp_path, 'cuda-minver = "99.0"')
    assert "Skipping the kernel late: its cuda-minver is 99.0" in configure(tmp_path)
    version, original = described(tmp_path)["toolkit_version"], tmp_path / "build.toml"
    text = original.read_text()
    for key, bound in (("minver", "99.1"), ("maxver", "11.0"), ("maxver", version)):
        original.write_text(f'{text}[general.cuda]\n{key} = "{bound}"\n')
        said = configure(tmp_path, succeeds=bound == version)
        assert (f"is CUDA {version}, and this project's {key} is" in said) == (bound != version)


def test_cutlass_is_found_or_asked_for(tmp_path):
    init(tmp_path, name="a", backends=["cuda"], binding="c")
    settings, headers = tmp_path / "build.toml", tmp_path / "checkout/include/cutlass"
    settings.write_text(settings.read_text().replace("[]", '["cutlass_3_10"]'))
    headers.mkdir(parents=True)
    (headers / "cutlass.h").touch()
    for minor in (9, 10):
        version = f"#define CUTLASS_MAJOR 3\n#define CUTLASS_MINOR {minor}\n"
        (headers / "version.h").write_text(version)
        said = configure(tmp_path, f"-DCUTLASS_PATH={tmp_path}/checkout", succeeds=minor == 10)
        assert ("needs CUTLASS 3.10 or later" in said) == (minor == 9)
    assert f"-isystem {headers.parent}" in (tmp_path / "build/tree/build.ninja").read_text()


def test_a_source_written_for_cuda_builds_for_rocm(tmp_path):
    init(tmp_path, name="a", backends=["rocm"])
    (tmp_path / "csrc/fill.cu").write_text(CUDA_ONLY)
    append(tmp_path, '[kernel.fill]\nbackend = "rocm"\ndepends = []\nsrc = ["csrc/fill.cu"]')
    append(tmp_path, 'hip-flags = ["-DWHO=1"]\nrocm-archs = ["gfx906", "gfx1030"]')
    assert "the default is: gfx900, gfx906:xnack-" in configure(tmp_path)
    assert "cannot compile for gfx1" in configure(tmp_path, "-DAMDGPU_TARGETS=gfx1", succeeds=False)
    configure(tmp_path, "-DAMDGPU_TARGETS=gfx1030")
    library = next(install(tmp_path).glob("tvm-ffi*-rocm*/variants/*/_a_rocm_*.so")).read_bytes()
    assert set(re.findall(rb"hipv4-amdgcn-amd-amdhsa--(gfx\d+)", library)) == {b"gfx1030"}
    assert b"__tvm_ffi_launch" in library


@pytest.mark.parametrize("named", ["", "oneapi"])
def test_one_package_with_sycl_and_a_cpu_tier(both, oneapi_root, named):
    """With no GPU, SYCL is passed over, and runs on the CPU only if it is named."""
    script = "import a, numpy\nx = numpy.arange(99, dtype='f')\n"
    script += "print(a.variant, *a.scale(numpy.empty_like(x), x, 0.25))"
    settings = {"A_VARIANT": named, "LD_LIBRARY_PATH": str(oneapi_root / "lib")}
    settings |= {"OCL_ICD_VENDORS": str(oneapi_root / "etc/OpenCL/vendors")}
    settings |= {"ONEAPI_DEVICE_SELECTOR": "*:cpu", "PYTHONPATH": str(both)}
    words = [sys.executable, "-c", script]
    done = subprocess.run(words, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    variant, *numbers = done.stdout.split()
    assert variant == (named or "cpu")
    assert ("finds only cpu. Using cpu." in done.stderr) == (not named)
    np.testing.assert_array_equal(np.array(numbers, float), np.arange(99) * 0.25)


@pytest.fixture(scope="module")
def both(tmp_path_factory, oneapi_root):
    """Installed by pip, with pybind11."""
    root = tmp_path_factory.mktemp("both")
    init(root / "a", backends=["cpu", "xpu"], binding="pybind11")
    append(root / "a", '[modelkiln]\ncpu-tiers = ["cpu"]')
    generate(root / "a")
    words = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    environment = os.environ | {"ONEAPI_ROOT": str(oneapi_root), "CXX": "g++"}
    subprocess.run([*words, "--target", root / "site", root / "a"], env=environment, check=True)
    return root / "site"
