"""What a project has built, and what this machine could build."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.textfiles import read_json
from modelkiln.contract.variants import DESCRIPTION, parse_variant
from modelkiln.nativebuild.layout import BUILD_FOLDER
from modelkiln.nativebuild.toolkits import cpu, cuda, oneapi, rocm
from modelkiln.nativebuild.toolkits.toolkit import Toolkit

FINDERS: dict[str, Callable[[], Toolkit]] = {
    "cpu": cpu.find,
    "cuda": cuda.find,
    "rocm": rocm.find,
    "oneapi": oneapi.find,
    cpu.CROSS_MACHINE: cpu.find_cross,
}


@dataclass(frozen=True)
class BuiltVariant:
    folder: Path  # holds variant.json
    fields: dict[str, Any]
    name: str
    backend: str
    machine: str
    package: Path | None  # the Python package that holds it; a plain C library has none


@dataclass(frozen=True)
class ToolkitReport:
    backend: str
    found: bool
    compiler: str | None = None
    version: str | None = None
    runtime_dirs: tuple[Path, ...] = ()
    reason: str | None = None  # why it is not found


def built_variants(root: Path) -> list[BuiltVariant]:
    """The variants in the project's `build/`: by machine, and the best first."""
    output, built = root.absolute() / BUILD_FOLDER, []
    for pattern in (f"*/*/{DESCRIPTION}", f"*/*/*/{DESCRIPTION}"):
        for path in output.glob(pattern):
            if any(part.startswith(".") for part in path.relative_to(output).parts):
                continue
            fields, top = read_json(path), path.parents[2]
            variant = parse_variant(fields, path.parent, path)
            package = top if top != output and (top / "metadata.json").is_file() else None
            machine = str(fields.get("machine"))
            built.append(
                BuiltVariant(path.parent, fields, variant.name, variant.backend, machine, package)
            )
    here = cpu.host_machine()
    return sorted(built, key=lambda one: (one.machine != here, -one.fields["priority"], one.name))


def toolkit_reports() -> list[ToolkitReport]:
    """One for each back end, and off Arm one for the cross compiler."""
    return [_report(name) for name in FINDERS if name != cpu.host_machine()]


def _report(name: str) -> ToolkitReport:
    try:
        toolkit = FINDERS[name]()
    except ModelkilnError as error:
        return ToolkitReport(name, False, reason=str(error))
    return ToolkitReport(name, True, toolkit.compiler, toolkit.version, toolkit.runtime_dirs)
