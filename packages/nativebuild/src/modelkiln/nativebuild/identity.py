"""The id that tells one build of a project from another."""

import re
import subprocess
from contextlib import suppress

from modelkiln.contract.errors import InputError, ModelkilnError
from modelkiln.contract.textfiles import read_text
from modelkiln.nativebuild.layout import BUILD_TOML
from modelkiln.nativebuild.project import Project

_ID = r"\w[\w.-]{0,63}"
_RECORD = re.compile(rf'set\(MODELKILN_ID "({_ID})"\)  # from inputs with the hash (\w+)')


def build_id(project: Project, given: str | None) -> str:
    """`given`, or else the last commit that changed the inputs, or else their hash."""
    if given is not None:
        if not re.fullmatch(_ID, given, re.ASCII):
            raise InputError(
                f"The id {given!r} should be 1 to 64 letters, digits, underscores, dots and dashes."
            )
        return given
    inputs = ("--", BUILD_TOML, *project.input_files())
    commit = _git(project, "rev-list", "-1", "HEAD", *inputs)[:7]
    if not commit:
        return project.content_id()
    # With the hash, two different edits of one commit never share an id.
    dirty = _git(project, "status", "--porcelain", "--ignored", "--untracked-files=all", *inputs)
    return f"{commit}_dirty_{project.content_id()[:8]}" if dirty else commit


def recorded_id(project: Project) -> str | None:
    """The id in the generated project, if it was derived from inputs that are still the same.

    Committing changes git's id but no input, and must not make generated files stale.
    """
    with suppress(ModelkilnError):
        found = _RECORD.search(read_text(project.root / "CMakeLists.txt"))
        if found and found[2] == project.content_id():
            return found[1]
    return None


def _git(project: Project, *arguments: str) -> str:
    """Nothing, if there is no git or no repository."""
    command = ["git", "--literal-pathspecs", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=project.root, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
