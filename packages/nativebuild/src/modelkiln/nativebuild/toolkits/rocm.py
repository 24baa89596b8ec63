"""The clang that compiles HIP. CMake drives it directly, and not through hipcc."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from modelkiln.contract.cpu import read_system_file
from modelkiln.contract.errors import InputError, ToolError
from modelkiln.nativebuild.toolkits.toolkit import (
    MissingToolkit,
    Toolkit,
    ask,
    first_error,
    first_program,
    folders_with,
    numbers,
)

USUAL_ROOT = Path("/opt/rocm")
DEFAULTS = (
    *("gfx900", "gfx906:xnack-", "gfx908:xnack-", "gfx90a:xnack+", "gfx90a:xnack-"),
    *("gfx940", "gfx941", "gfx942", "gfx1010", "gfx1012", "gfx1030"),
    *("gfx1100", "gfx1101", "gfx1102"),
)

_TARGET = re.compile(r"gfx[0-9a-f]+(-\d+)?(-generic)?(:(xnack|sramecc)[+-])*")
_HEADER = "include/hip/hip_version.h"


def find() -> Toolkit:
    root = _root()
    header = read_system_file(root / _HEADER)
    parts = re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) +(\d+)", header)
    if len(parts) != 2:
        raise ToolError(f"{root / _HEADER} gives no version. Install ROCm again.")
    libraries = (root / "lib", root / "lib64", root / f"lib/{os.uname().machine}-linux-gnu")
    flags = [f"--rocm-path={root}"]
    if bitcode := _device_libraries(root, libraries):
        flags.append(f"--rocm-device-lib-path={bitcode}")
    compiler = _compiler(root)
    return Toolkit(
        compiler,
        ".".join(parts),
        f"rocm_v{'_'.join(parts)}",
        folders_with("libamdhip64.so*", libraries)[:1],
        {
            "CMAKE_HIP_COMPILER": compiler,
            "CMAKE_HIP_FLAGS": f"{shlex.join(flags)} {os.getenv('HIPFLAGS', '')}".strip(),
            "ROCM_PATH": str(root),
        },
        {"HIP_PLATFORM": "amd"},  # which would be nvidia wherever nvcc is installed too
    )


def _root() -> Path:
    if given := os.environ.get("ROCM_PATH"):
        if (Path(given) / _HEADER).is_file():
            return Path(given).resolve()
        raise MissingToolkit(
            f"ROCM_PATH is {given}, which has no {_HEADER}. Install HIP there, or unset it."
        )
    hipcc = first_program(["hipcc"])  # a distribution's packages are under /usr
    for root in (USUAL_ROOT, *([Path(hipcc).resolve().parents[1]] if hipcc else [])):
        if (root / _HEADER).is_file():
            return root.resolve()
    raise MissingToolkit(
        f"There is no HIP in {USUAL_ROOT} or beside a hipcc on PATH. "
        "Install ROCm, or set ROCM_PATH."
    )


def _compiler(root: Path) -> str:
    for name, tail in (("HIPCXX", ""), ("HIP_CLANG_PATH", "/clang++")):
        if given := os.environ.get(name):
            compiler = first_program([given + tail])
            if compiler is None or Path(compiler).name == "hipcc":
                raise ToolError(f"{name} is {given}, which does not lead to a clang++. Correct it.")
            return compiler
    if compiler := first_program(_clangs(root)):
        return compiler
    raise MissingToolkit(f"HIP is in {root}, but its clang++ is not. Install it, or set HIPCXX.")


def _clangs(root: Path) -> Iterator[Path]:
    yield from (root / "llvm/bin/clang++", root / "lib/llvm/bin/clang++", root / "bin/amdclang++")
    # Of a distribution's several, only the one that hipcc runs can read the device libraries.
    said = ask([str(root / "bin/hipcc"), "--version"], {"HIP_PLATFORM": "amd"})[1]
    major, folder = re.search(r"clang version (\d+)", said), re.search(r"InstalledDir: (.*)", said)
    if major and folder:
        yield from (Path(folder[1]) / f"clang++-{major[1]}", Path(folder[1]) / "clang++")
    yield from sorted(root.glob("bin/clang++*"), key=lambda path: numbers(path.name), reverse=True)


def _device_libraries(root: Path, libraries: Iterable[Path]) -> Path | None:
    if given := os.environ.get("HIP_DEVICE_LIB_PATH"):
        if not (Path(given) / "ockl.bc").is_file():
            raise ToolError(f"HIP_DEVICE_LIB_PATH is {given}, which has no ockl.bc. Correct it.")
        return Path(given).resolve()
    found = folders_with("ockl.bc", (folder / "amdgcn/bitcode" for folder in (root, *libraries)))
    return found[0] if found else None  # newer ones lie in clang's own folder, where it looks


def describe(toolkit: Toolkit) -> str:
    return f"ROCm {toolkit.version} ({toolkit.compiler})"


def spelled(entry: str, setting: str) -> str:
    if not _TARGET.fullmatch(entry):
        raise InputError(
            f"{setting} has {entry!r}, which is not an AMD target. Write gfx1030 or gfx90a:xnack-."
        )
    return entry


def refusals(toolkit: Toolkit, entries: Iterable[str]) -> dict[str, str]:
    """Why they cannot be built, for those that the compiler or its device libraries lack."""
    command = [toolkit.compiler, *shlex.split(toolkit.settings["CMAKE_HIP_FLAGS"]), "-###", "-c"]
    refused = {}
    for entry in entries:
        works, said = ask([*command, f"--offload-arch={entry}", "-x", "hip", os.devnull])
        if "cannot find ROCm device library" in said:
            refused[entry] = "it lacks the device library"
        elif "invalid target ID" in said:
            refused[entry] = "the compiler has no such target"
        elif not works or ": error: " in said:  # with -###, clang reports errors and succeeds
            refused[entry] = first_error(said)
    return refused
