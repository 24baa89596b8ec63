"""The example's CPU kernel, cross-compiled for Arm and run under qemu.

There is no Python for Arm here, so a C function stands in for the tvm-ffi binding.
"""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from toolchain_example import copy_example

from modelkiln.nativebuild import build
from modelkiln.nativebuild.inventory import built_variants

PLAIN = """
[general]
name = "rms-norm"
backends = ["cpu"]

[kernel.cpu]
backend = "cpu"
depends = []
src = ["csrc/rms_norm_cpu.cpp", "entry.cpp"]
"""
ENTRY = """#include "csrc/rms_norm.h"
extern "C" __attribute__((visibility("default"))) const char* run(float* a, int rows, int columns) {
  RmsNorm({a + (rows + 1) * columns, a, a + rows * columns, rows, columns, 1e-3f}, nullptr);
  return Variant();
}
"""
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm is native here")


def test_a_plain_build_includes_arm_and_each_tier_matches_numpy(tmp_path):
    project = copy_example(tmp_path)
    (project / "build.toml").write_text(
        f'{PLAIN}[modelkiln]\ncpu-tiers = ["cpu", "cpu_dotprod", "cpu_i8mm"]\n'
    )
    (project / "entry.cpp").write_text(ENTRY)
    assert build(project) == project / "build/variants"
    driver, source = tmp_path / "driver", Path(__file__).with_name("cross_driver.cpp")
    subprocess.run(["aarch64-linux-gnu-g++", source, "-ldl", "-o", driver], check=True)

    random = np.random.default_rng(0)
    x, weight = (random.normal(size=size).astype(np.float32) for size in ((5, 333), 333))
    wide = x.astype(np.float64)
    expected = wide / np.sqrt(np.mean(wide**2, axis=1, keepdims=True) + 1e-3) * weight
    tiers = {one.name: one for one in built_variants(project) if one.machine == "aarch64"}
    cpus = {"cpu_i8mm": "max", "cpu_dotprod": "neoverse-n1", "cpu": "cortex-a72"}
    assert list(tiers) == list(cpus)
    for name, tier in tiers.items():
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpus[name]]
        command = [*qemu, driver, tier.folder / tier.fields["library"], "5", "333"]
        given = x.tobytes() + weight.tobytes()
        done = subprocess.run(command, input=given, capture_output=True, check=True)
        assert done.stderr.decode() == name
        out = np.frombuffer(done.stdout, np.float32).reshape(x.shape)
        np.testing.assert_allclose(out, expected, rtol=1e-5)


def test_the_tvm_ffi_package_cross_compiles(tmp_path, monkeypatch):
    project = copy_example(tmp_path)
    monkeypatch.setenv("CXXFLAGS", "-mtune=haswell")  # for CXX, and unknown to the Arm compiler
    build(project, variants=["cpu_dotprod"])
    (variant,) = built_variants(project)
    assert variant.package.name.endswith("-cpu-aarch64-linux")
    with (variant.folder / variant.fields["library"]).open("rb") as file:
        elf = ELFFile(file)
        assert elf["e_machine"] == "EM_AARCH64"
        assert elf.get_section_by_name(".dynsym").get_symbol_by_name("__tvm_ffi_rms_norm")
