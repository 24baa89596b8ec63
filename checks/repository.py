"""The packages of this repository, their files, and what they declare."""

from collections.abc import Iterator
from pathlib import Path

import nox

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


def requirements(package: str, extra: str | None = None) -> list[str]:
    """What the package, or one of its extras, needs from outside this repository."""
    project = nox.project.load_toml(ROOT / "packages" / package / "pyproject.toml")["project"]
    listed = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return [line for line in listed if not line.startswith("modelkiln")]


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)
