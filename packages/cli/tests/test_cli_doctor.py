"""`modelkiln doctor`, against what the system and its compilers say themselves."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln.cli.doctor import hardware
from modelkiln.contract import ToolError
from modelkiln.engine.runners import available
from modelkiln.engine.runners.choice import own_folder
from modelkiln.nativebuild.toolkits import cuda

NVIDIA_DRIVER = """#include <cstdio>
extern "C" {
int status;
int cuInit(unsigned) { return status; }
int cuDeviceGetCount(int* count) { *count = 3; return 0; }
int cuDeviceGet(int* device, int index) { *device = 10 + index; return 0; }
int cuDeviceGetName(char* name, int size, int device) {
  std::snprintf(name, size, "GPU %d", device);
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? (device == 10 ? 12 : 8) : attribute == 76 && device != 10 ? 6 : 0;
  return 0;
}}"""


@pytest.fixture
def doctor(tmp_path):
    def doctor(*flags, **settings):
        kept = {k: v for k, v in os.environ.items() if not k.startswith("MODELKILN_")}
        settings = kept | {"MODELKILN_CACHE": str(tmp_path / "cache")} | settings
        words = [sys.executable, "-m", "modelkiln.cli", "doctor", *flags]
        done = subprocess.run(words, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        if not flags:
            return done.stdout
        sections = json.loads(done.stdout)
        return {key: {one["name"]: one for one in found} for key, found in sections.items()}

    return doctor


def test_the_report_agrees_with_the_system(doctor, tmp_path):
    report = doctor("--json", CXX="g++")
    assert list(report) == ["cpu", "toolkits", "devices", "runners", "software"]
    stated = Path("/proc/cpuinfo").read_text().split()
    features = report["cpu"]["features"]["detail"].split()
    assert ("avx2" in features) == ("avx2" in stated)
    version = subprocess.check_output(["g++", "-dumpfullversion"], text=True).strip()
    assert version in report["toolkits"]["cpu"]["detail"]
    assert list(report["devices"]) == ["cuda", "rocm", "oneapi"]
    default = report["runners"].pop("default")["detail"]
    usable = [name for name, finding in report["runners"].items() if finding["usable"]]
    assert usable == available()
    assert default == usable[0]
    assert not (tmp_path / "cache").exists()


def test_each_fault_is_explained_and_hides_nothing_else(doctor, tmp_path):
    runners = tmp_path / "runners"
    shutil.copytree(own_folder() / "probe", runners / "probe")
    for name, changes in {"wide": {"requires": ["avx4096"]}, "empty": {}}.items():
        description = shutil.copytree(own_folder() / "cpu", runners / name) / "variant.json"
        fields = json.loads(description.read_text()) | {"name": name, **changes}
        description.write_text(json.dumps(fields))
    (runners / "empty" / fields["library"]).write_bytes(b"")
    (tmp_path / "file").touch()
    text = doctor(
        MODELKILN_RUNNER_PATH=str(runners),
        CUDACXX=str(tmp_path / "nvcc"),
        MODELKILN_CACHE=str(tmp_path / "file/cache"),
    )
    for line in (
        "wide +no +It needs avx4096",
        "empty +no +.*it is truncated",
        "cpu +yes",
        "cuda +no +.*CUDACXX",
        "cache +no +.*MODELKILN_CACHE",
    ):
        assert re.search(f"^  {line}", text, re.MULTILINE), text


def test_amd_devices_are_named_as_the_compiler_names_them(tmp_path, monkeypatch):
    for node, version in enumerate((0, 90010, 110001)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(
            f"simd_count 0\ngfx_target_version {version}\n"
        )
    monkeypatch.setattr("modelkiln.contract.devices._ROCM_DRIVERS", [tmp_path / "kfd"])
    with pytest.raises(hardware.NoDevice, match="needs AMD's GPU driver"):
        hardware.rocm_devices(tmp_path)
    (tmp_path / "kfd").touch()
    assert hardware.rocm_devices(tmp_path) == ["gfx90a", "gfx1101"]


def test_nvidia_devices_are_listed_as_native_builds_take_them(tmp_path, monkeypatch):
    driver = str(tmp_path / "libcuda.so")
    words = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", driver]
    subprocess.run(words, input=NVIDIA_DRIVER, text=True, check=True)
    monkeypatch.setattr("modelkiln.contract.devices._CUDA_DRIVER", driver)
    assert hardware.nvidia_devices() == ["GPU 10 (12.0)", "GPU 11 (8.6)", "GPU 12 (8.6)"]
    assert cuda.expand(None, ["native"], "CUDAARCHS") == ["8.6", "12.0"]
    ctypes.c_int.in_dll(ctypes.CDLL(driver), "status").value = 100
    with pytest.raises(hardware.NoDevice, match=r"no device \(status 100\)"):
        hardware.nvidia_devices()
    with pytest.raises(ToolError, match=r"CUDAARCHS is native, but .* shows no GPU"):
        cuda.expand(None, ["native"], "CUDAARCHS")
