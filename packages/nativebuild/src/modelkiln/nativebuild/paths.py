"""A project's path, and the paths and patterns in `build.toml`. A bad one raises ValueError."""

import glob
import re
from pathlib import Path, PurePosixPath

from modelkiln.contract.errors import InputError
from modelkiln.contract.textfiles import utf8_path
from modelkiln.nativebuild.layout import BUILD_FOLDER
from modelkiln.nativebuild.schema import literal_text

# What CMake or ninja takes for its own syntax, in a file's name and in the project's path.
_IN_NAME, _IN_ROOT = re.compile(r"[|\\]"), re.compile(r'[|\\;"\n]|\$[<({]')


def check_root(root: Path) -> None:
    if found := _IN_ROOT.search(utf8_path(root.resolve())):
        raise InputError(
            f"CMake cannot build in {root.resolve()}, as that path has {found[0]!r}. "
            "Rename the folder, or move the project."
        )


def expand_all(root: Path, entries: list[str]) -> tuple[str, ...]:
    """For each entry, the file of that name if there is one, or else what it matches."""
    names: list[str] = []
    for entry in entries:
        pattern = _inside(entry)
        found = [pattern] if (root / pattern).is_file() else matching(root, pattern)
        if not found:
            raise ValueError(f"{entry!r} matches no file in {root}.")
        if odd := next(filter(_IN_NAME.search, found), None):
            raise ValueError(f"CMake cannot build {odd!r}. Rename it, with no '|' or backslash.")
        names += map(literal_text, found)
    return tuple(dict.fromkeys(names))


def matching(root: Path, pattern: str) -> list[str]:
    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden)
    ours = (f"{BUILD_FOLDER}/", "cmake/")
    return sorted(name for name in matches if (root / name).is_file() and not name.startswith(ours))


def existing_folder(root: Path, entry: str) -> str:
    name = _inside(entry)
    if not (root / name).is_dir():
        raise ValueError(f"{entry!r} is not a folder in {root}.")
    return name


def _inside(entry: str) -> str:
    path = PurePosixPath(entry)
    if "\\" in entry:
        raise ValueError(f"{entry!r} has a backslash. Separate folders with '/'.")
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(
            f"{entry!r} is absolute or has '..', so a copy of the project would not build. "
            "Give a path inside the project."
        )
    return path.as_posix()
