"""`build`. It imports its work late, so that importing the package is free."""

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
    from modelkiln.nativebuild.freshness import Stamp, project_root, warn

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
    stamp = Stamp(project_root(Path(project)), controls)
    if earlier := stamp.earlier():
        result, notes = earlier
        for note in notes:
            warn(note)
        progress.note("Nothing has changed since the last build.")
        return result

    from modelkiln.nativebuild import building
    from modelkiln.nativebuild.project import Project

    return building.build(Project.load(Path(project)), controls, stamp)
