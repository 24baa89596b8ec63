"""Choosing among the builds of one native library.

A folder of variants holds `<variant>/variant.json` beside each library, and under `probe/` a
library that runs on any CPU of the architecture. Only the probe is loaded here: a wider library
could run an illegal instruction in its initialisers.
"""

import ctypes
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.contract.textfiles import read_json

FORMAT_VERSION = 1

DESCRIPTION = "variant.json"
PROBE = "probe/libmodelkiln_probe.so"

_MAX_FEATURES = 256
# 64-bit, little-endian: the magic, then the section table's offset, entry size and entries.
_ELF_HEADER = struct.Struct("<6s34xQ10x2H")
_REMEDY = "Build or install it again."


@dataclass(frozen=True)
class Variant:
    name: str
    library: Path
    requires: frozenset[str]  # CPU features, as the probe names them
    priority: int  # higher is faster
    backend: str = "cpu"
    binding: str = "c"
    architectures: tuple[str, ...] = ()  # of the devices that it has code for
    device_probe: Path | None = None


def find_variants(folder: Path) -> list[Variant]:
    """The variants built in `folder`, best first. None, if there is no such folder."""
    found = (_read(path) for path in folder.absolute().glob(f"*/{DESCRIPTION}"))
    return sorted(found, key=lambda variant: (-variant.priority, variant.name))


def check_whole(library: Path) -> None:
    """Raise OSError for a truncated library, on which dlopen would die of SIGBUS."""
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size)
    if len(header) == _ELF_HEADER.size:
        magic, start, entry_size, entries = _ELF_HEADER.unpack(header)
        if magic != b"\x7fELF\2\1" or library.stat().st_size >= start + entry_size * entries:
            return
    raise OSError("it is truncated")


def cpu_features(folder: Path) -> frozenset[str]:
    """The features that this CPU has and the operating system has turned on."""
    path = folder.absolute() / PROBE
    if not path.is_file():
        raise RunnerError(f"The CPU probe {path} is missing. {_REMEDY}")
    try:
        check_whole(path)
        probe = ctypes.CDLL(str(path)).modelkiln_cpu_features
    except (OSError, AttributeError) as error:
        raise RunnerError(
            f"The CPU probe does not load ({error}). It is damaged, or was built for another "
            f"kind of machine. {_REMEDY}"
        ) from error
    names = (ctypes.c_char_p * _MAX_FEATURES)()
    count = probe(names, _MAX_FEATURES)
    return frozenset(name.decode() for name in names[:count] if name)


def usable_variants(folder: Path) -> list[Variant]:
    """The CPU tiers in `folder` that this CPU can run, best first."""
    built = _cpu_tiers(folder)
    features = cpu_features(folder) if built else frozenset()
    return [variant for variant in built if variant.requires <= features]


def choose_variant(folder: str | os.PathLike[str], name: str | None = None) -> Variant:
    """The CPU tier called `name`, or else the best that this CPU can run."""
    folder = Path(folder)
    built = _cpu_tiers(folder)
    if not built:
        wanted = "No variant is" if name is None else f"Neither {name!r} nor any other variant is"
        raise RunnerError(f"{wanted} built in {folder}. {_REMEDY}")
    candidates = [variant for variant in built if name in (None, variant.name)]
    if not candidates:
        raise RunnerError(f"The variant {name!r} is not built. {folder} has {_names(built)}.")
    usable = usable_variants(folder)
    chosen = next((variant for variant in candidates if variant in usable), None)
    if chosen is None:
        least, features = candidates[-1], cpu_features(folder)
        remedy = f"It can run {_names(usable)}." if usable else f"Build a lower tier in {folder}."
        raise RunnerError(f"The variant {least.name} {lacking(least, features)}. {remedy}")
    if not chosen.library.is_file():
        raise RunnerError(f"{chosen.library} is missing. {_REMEDY}")
    return chosen


def lacking(variant: Variant, features: frozenset[str]) -> str:
    missing = ", ".join(sorted(variant.requires - features))
    return f"needs {missing}, which this CPU lacks or the system has turned off"


def _cpu_tiers(folder: Path) -> list[Variant]:
    return [variant for variant in find_variants(folder) if variant.backend == "cpu"]


def _names(variants: list[Variant]) -> str:
    return ", ".join(variant.name for variant in variants)


def _read(path: Path) -> Variant:
    try:
        fields = read_json(path)
    except ModelkilnError as error:
        raise RunnerError(f"{error} {_REMEDY}") from error
    return parse_variant(fields, path.parent, path)


def parse_variant(fields: dict[str, Any], folder: Path, source: Path) -> Variant:
    """`fields` are those of a variant.json, read from `source`. The library lies in `folder`."""
    match {"backend": "cpu", "binding": "c", "architectures": [], "device_probe": ""} | fields:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise RunnerError(
                f"{source} has format {version}, which this modelkiln does not know. "
                "Upgrade modelkiln."
            )
        case {
            "format_version": 1,
            "name": str(name),
            "library": str(library),
            "requires": list(requires),
            "priority": int(priority),
            "backend": str(backend),
            "binding": str(binding),
            "architectures": list(targets),
            "device_probe": str(probe),
        } if "/" not in library + probe and all(isinstance(x, str) for x in (*requires, *targets)):
            needs = (frozenset(requires), priority, backend, binding, tuple(targets))
            return Variant(name, folder / library, *needs, folder / probe if probe else None)
    raise RunnerError(
        f"{source} is damaged: it should give format_version, name, library (a file beside it), "
        f"requires and priority. {_REMEDY}"
    )
