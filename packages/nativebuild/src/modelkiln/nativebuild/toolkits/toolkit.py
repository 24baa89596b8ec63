"""What all toolkits have in common."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.contract.errors import ToolError


class MissingToolkit(ToolError):
    """It is not installed. A build goes on without it, unless it was asked for."""


@dataclass(frozen=True)
class Toolkit:
    compiler: str
    version: str
    variant: str = ""  # the name of what a GPU toolkit builds
    runtime_dirs: tuple[Path, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # CMake definitions
    environment: Mapping[str, str] = field(default_factory=dict)  # on top of the process's own


def ask(command: Sequence[str], environment: Mapping[str, str] | None = None) -> tuple[bool, str]:
    """Whether the program succeeded, and all that it printed."""
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return False, f"Cannot run {command[0]}: {error.strerror}."
    return done.returncode == 0, done.stdout


def first_program(candidates: Iterable[str | Path], path: str | None = None) -> str | None:
    """Links are kept, since a compiler may read its language from its name."""
    found = (shutil.which(os.fspath(candidate), path=path) for candidate in candidates)
    return next((str(Path(program).absolute()) for program in found if program), None)


def version_in(text: str, pattern: str, compiler: str) -> str:
    if found := re.search(pattern, text):
        return found[1]
    raise ToolError(f"{compiler} does not work, or is another program. It said:\n{text.strip()}")


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def folders_with(pattern: str, candidates: Iterable[Path]) -> tuple[Path, ...]:
    holding = (folder.resolve() for folder in candidates if any(folder.glob(pattern)))
    return tuple(dict.fromkeys(holding))


def first_error(output: str) -> str:
    found = re.search(r"(?:error|fatal) *: *(?:#error )?(?:-- )?(.*)", output)
    return found[1].strip() if found else output.strip()
