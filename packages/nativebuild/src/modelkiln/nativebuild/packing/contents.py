"""What goes into each archive of one variant's payload."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract import ToolError
from modelkiln.contract.variants import DESCRIPTION, PROBE, parse_variant
from modelkiln.nativebuild.inventory import BuiltVariant
from modelkiln.nativebuild.packing.archives import Member
from modelkiln.nativebuild.packing.dependencies import carried_libraries
from modelkiln.nativebuild.packing.elf import read_library

# Their run time is so large that those who have it installed should not have to fetch it.
_SEPARATE_RUNTIME = ("rocm",)


@dataclass(frozen=True)
class Contents:
    fields: dict[str, Any]  # of variant.json
    folder: str  # that holds variant.json, in the archives
    carried: list[str]
    archives: dict[str, dict[str, Member]]  # by the end of the archive's name


def contents_of(built: BuiltVariant) -> Contents:
    """The layout is that of the build, less the other variants. Libraries lie side by side."""
    root, variants = built.package or built.folder.parent, built.folder.parent
    inner = built.folder.relative_to(root).as_posix()
    fields = dict(built.fields)
    runtime_dirs = [Path(folder) for folder in fields.pop("runtime_dirs", ())]
    variant = parse_variant(fields, built.folder, built.folder / DESCRIPTION)
    own = [variant.library, *([variant.device_probe] if variant.device_probe else [])]
    carried = carried_libraries(own, built.backend, built.machine, runtime_dirs)

    members = {f"{inner}/{path.name}": _own_library(path, carried) for path in own}
    members[f"{inner}/{DESCRIPTION}"] = Member(json.dumps(fields, indent=2).encode() + b"\n")
    others = [_probe(variants / PROBE, built.machine)] if variant.requires else []
    if built.package:
        found = (
            path for path in root.rglob("*") if "__pycache__" not in path.parts[len(root.parts) :]
        )
        others += [path for path in found if path.is_file() and variants not in path.parents]
    members |= {path.relative_to(root).as_posix(): Member(path) for path in others}

    runtime: dict[str, Member] = {}
    for name, path in carried.items():
        file = path.resolve()
        runtime[f"{inner}/{file.name}"] = Member(file, read_library(file).edits)
        if name != file.name:
            runtime[f"{inner}/{name}"] = Member(link=file.name)
    apart = runtime and built.backend in _SEPARATE_RUNTIME
    archives = {"": members, "-runtime": runtime} if apart else {"": members | runtime}
    return Contents(fields, inner, sorted(carried), archives)


def _own_library(path: Path, carried: dict[str, Path]) -> Member:
    library = read_library(path)
    needed = sorted(carried.keys() & set(library.needed))
    if needed and not any(edit.startswith(b"$ORIGIN") for edit in library.edits.values()):
        raise ToolError(
            f"{path} has no run path, so it could not find {needed[0]} beside it. "
            "Build it again with this version of modelkiln."
        )
    return Member(path, library.edits)


def _probe(path: Path, machine: str) -> Path:
    if needed := sorted(carried_libraries([path], "cpu", machine, ())):
        raise ToolError(
            f"{path} needs {needed[0]}, but must load before any payload is unpacked. "
            "Link that library with --as-needed, and build again."
        )
    return path
