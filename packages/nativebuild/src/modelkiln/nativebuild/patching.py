"""Patches go onto a copy of the project, so there is nothing to undo, even after a kill."""

import filecmp
import shutil
from collections.abc import Sequence
from pathlib import Path

from modelkiln.contract.errors import InputError, ToolError
from modelkiln.contract.manifest import list_files
from modelkiln.nativebuild.layout import project_files
from modelkiln.nativebuild.toolkits.toolkit import ask


def patched_copy(root: Path, patches: Sequence[str], copy: Path) -> None:
    """A file whose content is as before keeps its time, and is not compiled again."""
    fresh = copy.with_name(f"{copy.name}.new")
    shutil.rmtree(fresh, ignore_errors=True)
    try:
        for path in filter(Path.is_file, project_files(root)):
            target = fresh / path.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        for name in patches:
            _apply(root / name, fresh)
        names = list_files(fresh)
        for name in set(list_files(copy)) - set(names):
            (copy / name).unlink()
        for name in names:
            target = copy / name
            if not (target.is_file() and filecmp.cmp(fresh / name, target, shallow=False)):
                target.parent.mkdir(parents=True, exist_ok=True)
                (fresh / name).replace(target)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def _apply(patch: Path, folder: Path) -> None:
    data, given = patch.read_bytes(), folder.with_suffix(".patch")
    if not data.strip():
        raise InputError(f"{patch} is empty. Write the diff again, or delete the file.")
    if b"\0" in data[:8]:  # not converted, as CMake applies the same file when pip builds
        raise InputError(f"{patch} is UTF-16, which `patch` cannot read. Save it as UTF-8.")
    given.write_bytes(data.removesuffix(b"\n") + b"\n")  # some editors drop the last line's end
    if shutil.which("patch"):
        # With no fuzz, a hunk whose context has changed fails, and does not land somewhere else.
        options = ["--batch", "--forward", "--fuzz=0", "--no-backup-if-mismatch", "--reject-file=-"]
        command = ["patch", "-p1", *options, "-d", str(folder), "-i", str(given)]
    elif shutil.which("git"):
        command = ["git", "-C", str(folder), "apply", str(given)]
    else:
        raise ToolError(f"Applying {patch} needs the program patch, or git. Install one.")
    # Inside a repository, git would take paths from its top, and skip the patch without a word.
    works, said = ask(command, {"GIT_CEILING_DIRECTORIES": str(folder.parent)})
    if not works:
        raise InputError(
            f"{patch} does not apply. It should be a unified diff of the sources as they are, "
            f"with paths like a/csrc/kernel.cpp.\n{said.strip()}"
        )
