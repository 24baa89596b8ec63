"""The packages of this repository, their files, and what they declare."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import nox
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("export", "quantize", "nativebuild", "engine")
PACKAGES = ("contract", *STAGES, "cli")


def files(folder: Path) -> Iterator[Path]:
    """The files under `folder`, less hidden ones, build outputs and virtual environments."""
    project = any((folder / name).exists() for name in ("pyproject.toml", "build.toml"))
    outputs = ("build", "dist") if project else ()
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in ("__pycache__", "node_modules", *outputs):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / "pyvenv.cfg").exists():
            yield from files(path)


def settings(package: str) -> dict[str, Any]:
    return nox.project.load_toml(ROOT / "packages" / package / "pyproject.toml")


def needs(package: str, *extras: str) -> dict[str, list[str]]:
    """The package and those of ours that it needs, each with what it then needs from outside."""
    found: dict[str, list[str]] = {}

    def visit(name: str, chosen: Iterable[str]) -> None:
        project = settings(name)["project"]
        lines = [line for extra in chosen for line in project["optional-dependencies"][extra]]
        if name not in found:
            lines += project["dependencies"]
        outside = found.setdefault(name, [])
        for line in lines:
            if (requirement := Requirement(line)).name.startswith("modelkiln-"):
                visit(requirement.name.removeprefix("modelkiln-"), sorted(requirement.extras))
            elif line not in outside:
                outside.append(line)

    visit(package, extras)
    return found


def requirements(package: str, *extras: str) -> list[str]:
    """All that the package needs from outside this repository."""
    return [line for lines in needs(package, *extras).values() for line in lines]


def is_compiled(package: str) -> bool:
    return (ROOT / "packages" / package / "CMakeLists.txt").exists()


def is_tested_with_torch(package: str) -> bool:
    return any(line.startswith("torch") for line in requirements(package, "test"))


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)
