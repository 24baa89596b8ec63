"""Devices as their drivers list them, with no runner or payload."""

import ctypes
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from modelkiln.contract.cpu import read_system_file
from modelkiln.contract.devices import CUDA_DRIVER, missing_driver, opencl_faults

_CUDA_MAJOR, _CUDA_MINOR = 75, 76  # of CUdevice_attribute
_TIMEOUT_S = 60


class NoDevice(Exception):
    """Why a back end has none."""


def cpu_name() -> str:
    named = re.search(
        r"^model name\s*: (.+)", read_system_file(Path("/proc/cpuinfo")), re.MULTILINE
    )
    return named[1] if named else "unnamed"


def cuda_devices() -> list[str]:
    _require_driver("cuda")
    driver, count = ctypes.CDLL(CUDA_DRIVER), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        raise NoDevice(f"NVIDIA's driver finds no device (status {status}).")
    devices = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CUDA_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CUDA_MINOR, device)
        devices.append(f"{name.value.decode(errors='replace')} ({major.value}.{minor.value})")
    return devices


def rocm_devices(topology: Path = Path("/sys/class/kfd/kfd/topology/nodes")) -> list[str]:
    _require_driver("rocm")  # a container sees the host's topology, even if it is given no GPU
    devices = []
    for node in sorted(topology.glob("*/properties")):
        # Two decimal digits each for the minor version and the stepping. A CPU has 0.
        stated = re.search(r"^gfx_target_version ([1-9]\d*)$", read_system_file(node), re.MULTILINE)
        if stated:
            version = int(stated[1])
            devices.append(f"gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}")
    if not devices:
        raise NoDevice("AMD's driver lists no GPU.")
    return devices


def oneapi_devices(runtime_dirs: Sequence[Path]) -> list[str]:
    """Those that sycl-ls lists, provided that their driver also loads in a Python with NumPy."""
    prefixes = [folder.parent for folder in runtime_dirs]
    program = next((path for root in prefixes if (path := root / "bin/sycl-ls").exists()), None)
    if program is None:
        raise NoDevice("Listing them takes sycl-ls, from the oneAPI toolkit.")
    import numpy  # noqa: F401 - loads the system's libstdc++, as in any program that uses it

    if faults := list(opencl_faults(*prefixes)):
        raise NoDevice(f"SYCL would miss a device, because {'; '.join(faults)}.")
    folders = [*map(str, runtime_dirs), *filter(None, [os.getenv("LD_LIBRARY_PATH")])]
    settings = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    try:
        done = subprocess.run(
            program, env=settings, capture_output=True, text=True, timeout=_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise NoDevice(f"{program} did not answer in {_TIMEOUT_S} s.") from None
    if devices := [line for line in done.stdout.splitlines() if line.startswith("[")]:
        return devices
    raise NoDevice(f"{program} lists no device. Install Intel's Level Zero or OpenCL driver.")


def _require_driver(backend: str) -> None:
    if reason := missing_driver(backend):
        raise NoDevice(f"It {reason}.")
