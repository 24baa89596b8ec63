"""The public functions. They import their work late, so that importing the package is free."""

import os
from collections.abc import Sequence
from pathlib import Path


def generate(
    project: str | os.PathLike[str],
    *,
    cmake_only: bool = False,
    ops_id: str | None = None,
    check: bool = False,
) -> list[Path]:
    """Write a standalone CMake project beside `build.toml`. Returns the files that changed.

    `cmake_only` leaves out `pyproject.toml`. `ops_id` labels the libraries, in place of a hash of
    the sources. With `check` nothing is written, and stale files raise `OutputError`.
    """
    from modelkiln.nativebuild import generated, rendering
    from modelkiln.nativebuild.project import Project

    loaded = Project.load(Path(project))
    files = rendering.render(loaded, cmake_only=cmake_only, ops_id=ops_id)
    if check:
        generated.check(loaded.root, files)
        return []
    return generated.write(loaded.root, files)


def build(
    project: str | os.PathLike[str], *, variants: Sequence[str] = (), jobs: int | None = None
) -> Path:
    """Compile into the project's `build/`. Returns the folder that holds the variants.

    With no `variants`, builds every tier that the compiler (`CXX`) can.
    """
    from modelkiln.nativebuild import building
    from modelkiln.nativebuild.project import Project

    names = [variants] if isinstance(variants, str) else variants
    return building.build(Project.load(Path(project)), names, jobs)
