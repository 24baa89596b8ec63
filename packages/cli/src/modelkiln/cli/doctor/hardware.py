"""Devices as their drivers list them, with no runner or payload."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from modelkiln.contract.cpu import read_system_file
from modelkiln.contract.devices import cuda_devices, missing_driver, opencl_faults

_TIMEOUT_S = 60


class NoDevice(Exception):
    """Why a back end has none."""


def cpu_name() -> str:
    named = re.search(
        r"^model name\s*: (.+)", read_system_file(Path("/proc/cpuinfo")), re.MULTILINE
    )
    return named[1] if named else "unnamed"


def nvidia_devices() -> list[str]:
    _require_driver("cuda")
    try:
        return [f"{one.name} ({one.architecture})" for one in cuda_devices()]
    except OSError as error:
        raise NoDevice(str(error)) from None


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
