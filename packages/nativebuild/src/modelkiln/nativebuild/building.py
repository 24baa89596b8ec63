"""Building a project into its `build/` folder.

The CMake project is generated afresh under `build/.modelkiln/`, so a build never changes the
project's own files. What lands in `build/` is the result of CMake's install step, as in a wheel.
"""

import filecmp
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import filelock
import pybind11

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, OutputError, UnsupportedError
from modelkiln.contract.manifest import hash_json, list_files
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.nativebuild import generated, rendering, tools
from modelkiln.nativebuild.jobs import default_jobs
from modelkiln.nativebuild.project import BUILD_FOLDER, Project
from modelkiln.nativebuild.schema import suggestion
from modelkiln.nativebuild.tiers import MACROS, TIER_NAMES, TIERS

_GPU_VARIANTS = ("cuda", "rocm", "oneapi", "xpu", "metal")


def build(project: Project, variants: Sequence[str], jobs: int | None) -> Path:
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise InputError(f"jobs must be 1 or more, not {jobs!r}.")
    compiler = tools.Compiler.find()
    if compiler.machine not in MACROS:
        raise UnsupportedError(
            f"{compiler.command} compiles for {compiler.machine}, "
            f"but only {' and '.join(MACROS)} are supported."
        )
    for name in variants:
        _check_variant(project, compiler, name)
    root = project.root.resolve()
    output = root / BUILD_FOLDER
    crossing = compiler.machine != platform.machine().replace("arm64", "aarch64")
    if crossing:
        output /= f"linux-{compiler.machine}"
    work = output / ".modelkiln"
    work.mkdir(parents=True, exist_ok=True)
    # A CMake tree holds absolute paths, so a project that was moved or copied needs a new one.
    source, tree = work / "source", work / f"tree-{hash_json([compiler.key, str(root)])[:12]}"
    settings: dict[str, object] = {
        "MODELKILN_SOURCE_DIR": root,
        "MODELKILN_VARIANTS": ";".join(variants),
    }
    if project.module and not crossing:
        settings.update(Python_EXECUTABLE=sys.executable, pybind11_DIR=pybind11.get_cmake_dir())
    with filelock.FileLock(work / "lock"):
        generated.write(source, rendering.render(project, cmake_only=True, ops_id=None))
        with progress.stage(f"Configuring {project.config.general.name}"):
            tools.configure(source, tree, compiler, settings)
        title = f"Compiling {(tree / 'variants.txt').read_text().replace(';', ', ')}"
        tools.compile_all(tree, jobs or default_jobs(), title)
        staged = work / "staged"
        shutil.rmtree(staged, ignore_errors=True)
        tools.install(tree, staged)
        _publish(staged, output, work / "published.json")
        shutil.rmtree(staged)
    return output / project.config.modelkiln.library.folder


def _check_variant(project: Project, compiler: tools.Compiler, name: str) -> None:
    if name.startswith(_GPU_VARIANTS):
        raise UnsupportedError(f"The variant {name} is not supported. Only CPU tiers are.")
    if name not in TIER_NAMES:
        raise InputError(f"There is no variant {name!r}. {suggestion(name, TIER_NAMES)}")
    if name not in project.config.modelkiln.cpu_tiers:
        raise InputError(f"{name} is not among the project's cpu-tiers. Add it in build.toml.")
    machines = [tier.machine for tier in TIERS if tier.name == name]
    if compiler.machine not in machines:
        raise InputError(
            f"{name} is a tier of {machines[0]}, but {compiler.command} compiles for "
            f"{compiler.machine}. Set CXX to a cross compiler, such as {machines[0]}-linux-gnu-g++."
        )


def _publish(staged: Path, output: Path, record: Path) -> None:
    """Make our files in `output` equal to `staged`, and leave all others alone.

    Each file is renamed into place, so a process that has the old library mapped keeps running.
    A variant that this build did not make is removed: it could be stale, and still be chosen.
    """
    earlier: set[str] = set(read_json(record)["files"]) if record.exists() else set()
    # A variant becomes visible with its description, so descriptions come last and go first.
    names = sorted(list_files(staged), key=_is_description)
    for name in names:
        if name not in earlier and os.path.lexists(output / name):
            raise OutputError(
                f"{output / name} would be replaced, but modelkiln did not write it. Move it away."
            )
    _record(record, earlier | set(names))
    for name in sorted(earlier - set(names), key=lambda name: (not _is_description(name), name)):
        path = output / name
        if _is_description(name) and path.exists():
            progress.note(f"Removing {path.parent}, which is not part of this build.")
        path.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()
    for name in names:
        target = output / name
        if not (target.is_file() and filecmp.cmp(staged / name, target, shallow=False)):
            target.parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(target)
    _record(record, set(names))


def _is_description(name: str) -> bool:
    return name.endswith("/variant.json")


def _record(path: Path, names: set[str]) -> None:
    with staged_file(path) as staged:
        write_json(staged, {"files": sorted(names)})
