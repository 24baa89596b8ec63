"""nvcc. Architectures are dotted, as in build.toml: 8.6, 9.0a, 12.0+PTX."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from modelkiln.contract.devices import cuda_devices
from modelkiln.contract.errors import InputError, ToolError
from modelkiln.nativebuild.toolkits.toolkit import (
    MissingToolkit,
    Toolkit,
    ask,
    first_error,
    first_program,
    folders_with,
    numbers,
    version_in,
)

USUAL_ROOT = Path("/usr/local/cuda")
# Code also runs on later minor versions, so these cover the GPUs from Pascal to Blackwell.
DEFAULTS = ("6.1", "7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
KEYWORDS = ("native", "all", "all-major")

_SPELLING = re.compile(r"(sm_|compute_)?([1-9]\d?)(\.?)(\d)([af]?)(\+PTX|-real|-virtual)?")


def find() -> Toolkit:
    nvcc, *flags = _command()
    version = version_in(ask([nvcc, "--version"])[1], r"release (\d+\.\d+)", nvcc)
    # What is on PATH may be a script or a link. nvcc itself knows where its toolkit is.
    top = re.search(r"#\$ TOP=(.*)", ask([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])[1])
    root = Path(top[1]) if top else Path(nvcc).resolve().parents[1]
    return Toolkit(
        nvcc,
        version,
        f"cuda_v{numbers(version)[0]}",
        _runtime_dirs(root, version),
        {"CMAKE_CUDA_COMPILER": ";".join([nvcc, *flags])},
    )


def _command() -> list[str]:
    if given := os.environ.get("CUDACXX", "").strip():
        program, *flags = [given] if Path(given).exists() else given.split()
        if nvcc := first_program([program]):
            return [nvcc, *flags]
        raise ToolError(f"CUDACXX is {given}, which is not a program. Set it to nvcc, or unset it.")
    if nvcc := first_program([USUAL_ROOT / "bin/nvcc", "nvcc"]):
        return [nvcc]
    raise MissingToolkit(
        f"There is no nvcc in {USUAL_ROOT}/bin or on PATH. Install CUDA, or set CUDACXX."
    )


def _runtime_dirs(root: Path, version: str) -> tuple[Path, ...]:
    """The named folders, and else the first with a run time that fits this nvcc."""
    runtime, target = f"libcudart.so.{numbers(version)[0]}*", f"targets/{os.uname().machine}-linux"
    named = {name: Path(x) for name in ("CUDART_LIB_DIR", "CUDA_LIB_DIR") if (x := os.getenv(name))}
    for name, folder in named.items():
        if not folder.is_dir():
            raise ToolError(f"{name} is {folder}, which is not a folder. Correct or unset it.")
    if named:
        name, folder = next(iter(named.items()))
        if not any(folder.glob(runtime)):
            raise ToolError(
                f"{name} is {folder}, which has no {runtime[:-1]} for nvcc {version}. "
                "Set CUDART_LIB_DIR to the folder that has it."
            )
        return tuple(dict.fromkeys(folder.resolve() for folder in named.values()))
    own = (root / "lib64", root / target / "lib", root / "lib")
    usual = (USUAL_ROOT / "lib64", Path("/opt/cuda") / target / "lib")
    system = Path(f"/usr/lib/{os.uname().machine}-linux-gnu")
    return folders_with(runtime, (*own, *usual, system))[:1]


def host_compiler(toolkit: Toolkit, cxx: str, defined: str | None, flags: str) -> str:
    """The host compiler to give nvcc, once nvcc has accepted it. `flags` are the user's own."""
    choices = {
        "CUDAHOSTCXX": os.getenv("CUDAHOSTCXX"),
        "CMAKE_CUDA_HOST_COMPILER": defined,
        "NVCC_CCBIN": os.getenv("NVCC_CCBIN"),
        # nvcc takes a bare program, and CXX may be "ccache g++ -m64".
        "CXX": next((x for x in shlex.split(cxx) if not x.endswith("ccache")), cxx),
    }
    setting, given = next((name, value) for name, value in choices.items() if value)
    host = first_program([given, Path(given) / "g++"])
    if host is None:
        raise ToolError(f"{setting} is {given}, which is not a program. Set it to g++ or clang++.")
    waivers = set(re.findall(r"-allow-unsupported-compiler", flags))
    works, said = ask([toolkit.compiler, "-ccbin", host, *waivers, "-E", "-x", "cu", os.devnull])
    if not works:
        clash = first_error(said).partition(" The nvcc flag")[0].rstrip(".!")
        raise ToolError(
            f"{describe(toolkit)} does not accept the host compiler {host} (from {setting}): "
            f"{clash}. Set CUDAHOSTCXX to a compiler that it supports, or CUDACXX to another nvcc."
        )
    return host


def describe(toolkit: Toolkit) -> str:
    return f"nvcc {toolkit.version} ({toolkit.compiler})"


def spelled(entry: str, setting: str) -> str:
    """Reads CMake's spelling too, in which a bare 86 means machine code and PTX."""
    if entry in KEYWORDS:
        return entry
    found = _SPELLING.fullmatch(entry)
    if not found:
        raise InputError(
            f"{setting} has {entry!r}, which is not a CUDA architecture. Write 8.6, 9.0a, "
            f"12.0+PTX, CMake's 86 or 86-real, or one of {', '.join(KEYWORDS)}."
        )
    prefix, major, dot, minor, suffix, kind = found.groups()
    ptx = kind in ("+PTX", "-virtual") or prefix == "compute_" or not (prefix or dot or kind)
    return f"{major}.{minor}{suffix}{'+PTX' if ptx else ''}"


def expand(toolkit: Toolkit, entries: Sequence[str], setting: str) -> list[str]:
    """The list with its keywords replaced, and each architecture once."""
    found: list[str] = []
    for entry in entries:
        if entry == "native":
            found += _native(setting)
        elif entry in KEYWORDS:
            known = _known(toolkit)
            majors = [one for one in known if one.endswith(".0") or one == known[0]]
            found += with_ptx(known if entry == "all" else majors)
        else:
            found.append(entry)
    return [one for one in dict.fromkeys(found) if f"{one}+PTX" not in found]


def with_ptx(entries: Sequence[str]) -> list[str]:
    """PTX for the newest lets the driver compile for GPUs that come later."""
    newest = max(entries, key=numbers, default=None)
    return [f"{one}+PTX" if one == newest and one[-1].isdigit() else one for one in entries]


def refusals(toolkit: Toolkit, entries: Iterable[str]) -> dict[str, str]:
    """Why nvcc cannot build them, for those that it cannot."""
    known, refused = _known(toolkit), {}
    for entry in entries:
        code = "sm_" + entry.removesuffix("+PTX").replace(".", "")
        if ask([toolkit.compiler, "--dryrun", f"-arch={code}", "-c", "-x", "cu", os.devnull])[0]:
            continue
        if known and numbers(entry) < numbers(known[0]):
            refused[entry] = f"it is too new, and starts at {known[0]}"
        elif known and numbers(entry) > numbers(known[-1]):
            refused[entry] = f"it is too old, and ends at {known[-1]}"
        else:
            refused[entry] = f"it has {', '.join(known)}"
    return refused


def _known(toolkit: Toolkit) -> list[str]:
    codes = re.findall(r"sm_(\d+)(\d)\b", ask([toolkit.compiler, "--list-gpu-code"])[1])
    return sorted((".".join(code) for code in codes), key=numbers)


def _native(setting: str) -> list[str]:
    try:
        return sorted({device.architecture for device in cuda_devices()}, key=numbers)
    except OSError as error:
        raise ToolError(
            f"{setting} is native, but NVIDIA's driver shows no GPU. Name architectures."
        ) from error
