"""Each package on each Python, and at the lowest versions that it declares.

uv builds and installs here, as pip cannot resolve downwards.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import nox
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from checks.environments import TORCH, kept_wheel, pip
from checks.repository import (
    PACKAGES,
    ROOT,
    group,
    is_tested_with_torch,
    needs,
    requirements,
    settings,
)

PYTHONS = ("3.11", "3.12", "3.13")
# A release with no wheel for this Python is not one that a user would get.
DOWNWARDS = ("--resolution=lowest-direct", "--only-binary=:all:")


def cells() -> list[Any]:
    """Parameters `python`, `package` and `lowest`, named as in `engine-3.13` or `engine-lowest`."""
    columns = {**{python: python for python in PYTHONS}, "lowest": PYTHONS[0]}
    return [
        nox.param(python, name, column == "lowest", id=f"{name}-{column}", tags=[name, column])
        for column, python in columns.items()
        for name in PACKAGES
    ]


def install_cell(session: nox.Session, package: str, lowest: bool) -> None:
    """Build the package and those of ours that it needs, and install it with its `test` extra."""
    pip(session, *group("matrix"))
    needed = needs(package, "test")
    wanted = [_wheel(session, name, lowest) for name in needed]
    wanted += requirements(package, "test")
    if lowest:
        wanted += DOWNWARDS
    elif is_tested_with_torch(package):
        wanted.append(TORCH)
    # A reused environment would keep our old code, and versions that are not the lowest.
    _uv(session, "pip", "install", "--upgrade", "--reinstall", *wanted)
    if lowest:
        listed = json.loads(_uv(session, "pip", "list", "--format=json"))
        _check_bounds(session, needed[package], {one["name"]: one["version"] for one in listed})


def _wheel(session: nox.Session, package: str, lowest: bool) -> str:
    def build(output: Path) -> None:
        with tempfile.TemporaryDirectory() as work:
            pins = Path(work, "pins.txt")
            pins.write_text(_lowest_builders(session, package, Path(work)) if lowest else "")
            folder = ROOT / "packages" / package
            _uv(session, "build", f"--build-constraints={pins}", f"--out-dir={output}", str(folder))

    return kept_wheel(session, package, "lowest" if lowest else "newest", build)


def _lowest_builders(session: nox.Session, package: str, work: Path) -> str:
    """Pins for what builds the package."""
    declared = settings(package)["build-system"]["requires"]
    (source := work / "requires.txt").write_text("\n".join(declared))
    plain = ("--no-deps", "--no-header", "--no-annotate")
    pins = _uv(session, "pip", "compile", *plain, *DOWNWARDS, str(source))
    _check_bounds(session, declared, dict(line.split("==") for line in pins.split()))
    return pins


def _check_bounds(session: nox.Session, declared: list[str], versions: dict[str, str]) -> None:
    """Fail if a lower bound is not what was chosen, since the tests then say nothing of it."""
    chosen = {canonicalize_name(name): Version(version) for name, version in versions.items()}
    tried, untried = set(), set()
    for requirement in map(Requirement, declared):
        version = chosen[canonicalize_name(requirement.name)]
        tried.add(f"{requirement.name} {version}")
        bounds = [Version(one.version) for one in requirement.specifier if one.operator == ">="]
        # A series' first patch releases may be yanked, or have no wheel.
        if not any((version.major, version.minor) == (one.major, one.minor) for one in bounds):
            untried.add(f"{requirement} gives {version}")
    if untried:
        session.error(f"Raise these lower bounds to what installs: {'; '.join(sorted(untried))}.")
    session.log(f"At their lower bounds: {', '.join(sorted(tried))}")


def _uv(session: nox.Session, *arguments: str) -> str:
    python = f"--python={session.bin}/python"
    return str(session.run("uv", *arguments, python, silent=True, stderr=None))
