"""The sections of the report. A fault in one is a finding, and never hides the others."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from modelkiln.cli.doctor import hardware
from modelkiln.contract import ModelkilnError
from modelkiln.contract.cache import cache_root
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.loading import Unusable, try_loading
from modelkiln.contract.variants import cpu_features
from modelkiln.engine.footprint import size_text
from modelkiln.engine.runners.choice import (
    Runner,
    candidates,
    checked_runner,
    load_runner,
    own_folder,
)
from modelkiln.nativebuild.inventory import ToolkitReport, toolkit_reports

_OPTIONAL_PACKAGES = {"torch": "tracing, and verify against a checkpoint"}


@dataclass(frozen=True)
class Finding:
    name: str
    usable: bool
    detail: str


def examine() -> dict[str, list[Finding]]:
    toolkits = toolkit_reports()
    sections: dict[str, Callable[[], Iterator[Finding]]] = {
        "cpu": _cpu,
        "toolkits": lambda: map(_toolkit, toolkits),
        "devices": lambda: _devices(toolkits),
        "runners": _runners,
        "software": _software,
    }
    return {title: list(_surviving(title, section)) for title, section in sections.items()}


def _surviving(title: str, section: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from section()
    except (ModelkilnError, OSError) as error:
        yield Finding(title, False, str(error))


def _cpu() -> Iterator[Finding]:
    yield Finding(os.uname().machine, True, f"{hardware.cpu_name()}, {thread_count(None)} threads")
    yield Finding("features", True, " ".join(sorted(cpu_features(own_folder()))))


def _toolkit(report: ToolkitReport) -> Finding:
    detail = f"{report.compiler}, {report.version}" if report.found else str(report.reason)
    return Finding(report.backend, report.found, detail)


def _devices(toolkits: list[ToolkitReport]) -> Iterator[Finding]:
    oneapi = next(report for report in toolkits if report.backend == "oneapi")
    runtime_dirs = [Path(folder) for folder in oneapi.runtime_dirs] if oneapi.found else []
    searches: dict[str, Callable[[], list[str]]] = {
        "cuda": hardware.nvidia_devices,
        "rocm": hardware.rocm_devices,
        "oneapi": lambda: hardware.oneapi_devices(runtime_dirs),
    }
    for backend, search in searches.items():
        try:
            yield from (Finding(backend, True, device) for device in search())
        except hardware.NoDevice as reason:
            yield Finding(backend, False, str(reason))


def _runners() -> Iterator[Finding]:
    usable: dict[Path, Runner] = {}
    for candidate in candidates():
        try:
            usable[candidate.variant.library] = runner = try_loading(candidate, checked_runner)
            yield Finding(candidate.variant.name, True, f"{candidate.folder}{_device(runner)}")
        except Unusable as reason:
            yield Finding(candidate.variant.name, False, f"It {reason}.")
    runner = load_runner(None)
    ahead = (usable.get(one.variant.library) for one in runner.rivals)
    yield Finding("default", True, next(filter(None, ahead), runner).name)


def _device(runner: Runner) -> str:
    if (device := runner.device()) is None:
        return ""
    memory = f"{size_text(device.free_bytes)} free of {size_text(device.total_bytes)}"
    return f", on {device.name} ({memory}), and it answers as the CPU does"


def _software() -> Iterator[Finding]:
    root = cache_root()
    nearest = next(path for path in (root, *root.absolute().parents) if path.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    remedy = "" if writable else " cannot be written. Set MODELKILN_CACHE to another folder."
    yield Finding("cache", writable, f"{root}{remedy}")
    try:
        import onnxruntime

        providers = ", ".join(onnxruntime.get_available_providers())
        yield Finding("onnxruntime", True, f"{onnxruntime.__version__}: {providers}")
    except ImportError as error:
        yield Finding("onnxruntime", False, f"Images, slim and verify need it: {error}.")
    for name, purpose in _OPTIONAL_PACKAGES.items():
        try:
            yield Finding(name, True, metadata.version(name))
        except metadata.PackageNotFoundError:
            yield Finding(name, False, f"Not installed. It is needed only for {purpose}.")
