"""Knowing that nothing has changed, without reading build.toml or starting CMake.

A successful build leaves a stamp: its settings, and the size and times of every file that it read
or wrote. This module and its imports are all that a build with no work to do loads.
"""

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.leftovers import sweep
from modelkiln.contract.manifest import hash_json
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.nativebuild.controls import Controls
from modelkiln.nativebuild.layout import BUILD_TOML, WORK, project_files
from modelkiln.nativebuild.toolkits import cuda, oneapi, rocm
from modelkiln.nativebuild.toolkits.toolkit import ask

# What compilers, linkers and CMake read.
TOOL_VARIABLES = re.compile(
    r"CXX.*|CPATH|CPLUS_INCLUDE_PATH|LDFLAGS|LIBRARY_PATH|SOURCE_DATE_EPOCH|ICPXCFG"
    r"|CUDA(?!_VISIBLE|ARCHS).*|NVCC_.*|HIP(?!_VISIBLE).*|ROCM_PATH|ONEAPI_ROOT|CUTLASS_PATH"
    r"|CMAKE_(?!BUILD_PARALLEL_LEVEL|.*_ARCHITECTURES).*|MODELKILN_AARCH64_.*"
)

Signatures = dict[str, list[int]]


class Stamp:
    def __init__(self, root: Path, controls: Controls) -> None:
        """Takes the state of all that a plan is made from, before it is made."""
        self._path = root / WORK / "stamp.json"
        watched = [root / BUILD_TOML, *project_files(Path(__file__).parent), *_toolkit_places()]
        self._key = hash_json(
            [
                dataclasses.asdict(controls) | {"jobs": None},
                [tool_variables(), os.getenv("PATH"), sys.executable, str(root)],
                controls.ops_id or ask(["git", "-C", str(root), "rev-parse", "HEAD"]),
                _signatures(watched),
                list(map(str, project_files(root))),  # a new file may match a pattern
            ]
        )

    def earlier(self) -> tuple[Path, list[str]] | None:
        """The result and the warnings of a build that would do the same as this one."""
        sweep(self._path.parent)  # that build may have been killed at its very end
        with suppress(ModelkilnError):
            match read_json(self._path):
                case {"key": self._key, "files": dict(files), "result": result, "notes": notes}:
                    return (Path(result), notes) if files == _signatures(files) else None
        return None

    def begin(self) -> None:
        self._path.unlink(missing_ok=True)
        self._path.touch()  # to read the time from the file system's own clock
        self._started = self._path.stat().st_ctime_ns

    def write(
        self, read: Iterable[Path], written: Iterable[Path], result: Path, notes: Sequence[str]
    ) -> None:
        """Unless a file was edited during the build, which may have read it before that."""
        work = self._path.parent
        inputs = _signatures(path for path in read if work not in path.parents)
        if all(signature[-1] < self._started for signature in inputs.values() if signature):
            files = inputs | _signatures(written)
            with staged_file(self._path) as staged:
                write_json(
                    staged,
                    {"key": self._key, "files": files, "result": str(result), "notes": notes},
                )


def tool_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(os.environ) if TOOL_VARIABLES.fullmatch(name)}


def _toolkit_places() -> list[Path]:
    """Folders that change when a compiler is installed, or a link is turned to another one."""
    roots = [cuda.USUAL_ROOT, rocm.USUAL_ROOT, oneapi.USUAL_ROOT]
    roots += [Path(root) for name in ("ROCM_PATH", "ONEAPI_ROOT") if (root := os.getenv(name))]
    searched = [Path(folder) for folder in os.get_exec_path() if Path(folder).is_absolute()]
    return [*searched, *(root / x for root in roots for x in ("bin", "compiler/latest"))]


def _signatures(paths: Iterable[str | Path]) -> Signatures:
    found: Signatures = {}
    for path in map(str, paths):
        try:
            status = os.stat(path)  # noqa: PTH116 (thousands of headers)
            found[path] = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        except OSError:
            found[path] = []
    return found
