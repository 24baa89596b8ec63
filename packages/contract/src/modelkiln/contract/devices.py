"""Whether this machine has a device for a GPU variant."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from modelkiln.contract.cpu import read_system_file
from modelkiln.contract.variants import Variant, check_whole

_CUDA_DRIVER = "libcuda.so.1"
_ROCM_DRIVERS = ("/dev/kfd", "/dev/dxg")  # Linux's, and WSL's
_ABORTING_ROCM = ("rocm_v4_", "rocm_v5_")  # they end the process if any visible GPU has no code
_TEXT_BYTES = 1 << 16
_CUDA_MAJOR, _CUDA_MINOR = 75, 76  # of CUdevice_attribute


class Device(NamedTuple):
    architecture: str  # "8.6" or "gfx90a:xnack-"; for oneAPI, "gpu", "cpu" or "other"
    name: str


def missing_driver(backend: str) -> str | None:
    """A reason that is known before a payload of some hundred megabytes is unpacked."""
    if backend == "rocm" and not any(Path(name).exists() for name in _ROCM_DRIVERS):
        return f"needs AMD's GPU driver, and there is no {_ROCM_DRIVERS[0]}"
    if backend == "cuda":
        try:
            ctypes.CDLL(_CUDA_DRIVER)
        except OSError as error:
            return f"needs NVIDIA's driver ({error})"
    return None


def cuda_devices() -> list[Device]:
    """As NVIDIA's driver lists them. Raises OSError if there is no driver, or it has none."""
    driver, count = ctypes.CDLL(_CUDA_DRIVER), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        raise OSError(f"NVIDIA's driver finds no device (status {status}).")
    devices = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CUDA_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CUDA_MINOR, device)
        devices.append(Device(f"{major.value}.{minor.value}", name.value.decode(errors="replace")))
    return devices


def missing_device(variant: Variant, *, named: bool) -> str | None:
    """Why no device can run it. Raises OSError if the vendor's run time does not load."""
    if variant.device_probe is None:
        return None
    check_whole(variant.device_probe)
    # The drivers go first, so that one which brings a newer libstdc++ gets it.
    faults = list(opencl_faults()) if variant.backend == "oneapi" else []
    text = ctypes.create_string_buffer(_TEXT_BYTES)
    count = ctypes.CDLL(str(variant.device_probe)).modelkiln_devices(text, len(text))
    report = text.value.decode(errors="replace").strip()
    if count <= 0:
        return f"finds no device: {'; '.join(filter(None, [report, *faults]))}"
    devices = [Device(*line.partition("\t")[::2]) for line in report.splitlines()]
    return mismatch(variant, devices, named=named)


def mismatch(variant: Variant, devices: list[Device], *, named: bool) -> str | None:
    found = ", ".join(f"{device.name} ({device.architecture})" for device in devices)
    if variant.backend not in _RUNS:
        if named or any(device.architecture == "gpu" for device in devices):
            return None
        return f"finds no GPU, only {found}, which it takes when asked for by name"
    runs = _RUNS[variant.backend]
    served = [
        any(runs(code, one.architecture) for code in variant.architectures) for one in devices
    ]
    has = f"has code for {', '.join(variant.architectures)}"
    if not any(served):
        return f"{has}, and none for {found}"
    if variant.name.startswith(_ABORTING_ROCM) and not all(served):
        return (
            f"{has}, and before ROCm 6 it needs some for each of {found}. Hide the others with "
            "HIP_VISIBLE_DEVICES"
        )
    return None


def opencl_faults(*prefixes: Path) -> Iterator[str]:
    """Why installed OpenCL drivers do not load. SYCL reports that as zero devices, and no error."""
    for driver in _opencl_drivers(prefixes):
        try:
            ctypes.CDLL(driver)
        except OSError as error:
            remedy = ""
            if "libstdc++" in str(error):
                remedy = (
                    ". This process has loaded a libstdc++ that is too old for it, as importing "
                    "NumPy does: put oneAPI's lib folder on LD_LIBRARY_PATH"
                )
            yield f"the OpenCL driver {driver} does not load ({error}){remedy}"


def _opencl_drivers(prefixes: tuple[Path, ...]) -> list[str]:
    roots = [Path("/"), *prefixes]
    roots += [Path(root) for name in ("ONEAPI_ROOT", "CONDA_PREFIX") if (root := os.getenv(name))]
    folders = [root / "etc/OpenCL/vendors" for root in roots]
    if chosen := os.getenv("OCL_ICD_VENDORS"):
        folders = [Path(chosen)]
    drivers = [
        read_system_file(file) for folder in folders for file in sorted(folder.glob("*.icd"))
    ]
    drivers += os.getenv("OCL_ICD_FILENAMES", "").split(os.pathsep)
    return list(filter(None, dict.fromkeys(drivers)))


def _cuda_runs(code: str, device: str) -> bool:
    """Machine code runs on later minor versions, and PTX on anything later. `a` code on neither."""
    built, found = (tuple(map(int, re.findall(r"\d+", text))) for text in (code, device))
    if code.removesuffix("+PTX").endswith("a"):
        return built == found
    portable = code.endswith("+PTX") and not code.endswith("f+PTX")
    return built <= found and (portable or built[:1] == found[:1])


def _rocm_runs(code: str, device: str) -> bool:
    """A feature that the code leaves out, such as xnack, may be on or off."""
    (built, *needs), (found, *features) = code.split(":"), device.split(":")
    opposites = {need[:-1] + ("-" if need.endswith("+") else "+") for need in needs}
    return built == found and opposites.isdisjoint(features)


_RUNS: dict[str, Callable[[str, str], bool]] = {"cuda": _cuda_runs, "rocm": _rocm_runs}
