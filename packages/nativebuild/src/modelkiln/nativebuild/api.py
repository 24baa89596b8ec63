"""`build`, `generate` and `init`. Each imports its work late, so importing the package is free."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path


def build(
    project: str | os.PathLike[str],
    *,
    variants: Sequence[str] = (),
    jobs: int | None = None,
    skip: Sequence[str] = (),
    cpu_target: str | None = None,
    defs: Mapping[str, Sequence[str]] | None = None,
    cuda_architectures: Sequence[str] = (),
    amdgpu_targets: Sequence[str] = (),
    compiler_cache: str | None = None,
    ops_id: str | None = None,
) -> Path:
    """Compile into the project's `build/`. Returns the folder of the variants, or of the packages.

    With no `variants`, builds all that this machine's toolkits can. Each keyword is the flag of
    that name, and falls back on its MODELKILN_ variable. `defs` has CMake definitions by back end,
    as in `{"cuda": ["-DCMAKE_CUDA_FLAGS=-lineinfo"]}`.
    """
    from modelkiln.contract import progress
    from modelkiln.nativebuild.controls import read_controls
    from modelkiln.nativebuild.freshness import Stamp
    from modelkiln.nativebuild.layout import project_root

    controls = read_controls(
        variants=variants,
        skip=skip,
        cpu_target=cpu_target,
        defs=defs or {},
        cuda_architectures=cuda_architectures,
        amdgpu_targets=amdgpu_targets,
        jobs=jobs,
        compiler_cache=compiler_cache,
        ops_id=ops_id,
    )
    stamp = Stamp(project_root(Path(project)).resolve(), controls)
    if earlier := stamp.earlier():
        result, notes = earlier
        for note in notes:
            progress.warn_each_time(note)
        progress.note("Nothing has changed since the last build.")
        return result

    from modelkiln.nativebuild import building
    from modelkiln.nativebuild.project import Project

    return building.build(Project.load(Path(project)), controls, stamp)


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
