"""`generate` and `init`. They import their work late, so that importing the package is free."""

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

    `cmake_only` leaves out `pyproject.toml`. `ops_id` labels the libraries, in place of the git
    commit or a hash of the sources. With `check` nothing is written, and stale files raise
    `OutputError`.
    """
    from modelkiln.nativebuild import generated, identity, rendering
    from modelkiln.nativebuild.project import Project

    loaded = Project.load(Path(project))
    kept = identity.recorded_id(loaded) if check and ops_id is None else None
    files = rendering.render(loaded, cmake_only=cmake_only, ops_id=ops_id, derived_id=kept)
    if check:
        generated.check(loaded.root, files)
        return []
    return generated.write(loaded.root, files)


def init(
    project: str | os.PathLike[str],
    *,
    name: str | None = None,
    backends: Sequence[str] = ("cpu",),
    binding: str = "tvm-ffi",
) -> list[Path]:
    """Start a project that has one small kernel for each back end. Returns the files written.

    `name` is by default the folder's. `binding` is tvm-ffi, pybind11, or c for a plain library.
    """
    from modelkiln.nativebuild import starter

    chosen = [backends] if isinstance(backends, str) else backends
    return starter.write(Path(project), name, chosen, binding)
