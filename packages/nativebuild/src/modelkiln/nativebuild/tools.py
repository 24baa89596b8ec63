"""Running the compiler, CMake and ninja, and saying what went wrong."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cmake
import ninja

from modelkiln.contract import progress
from modelkiln.contract.errors import ToolError
from modelkiln.contract.manifest import hash_json

_CMAKE = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
_NINJA = str(Path(ninja.BIN_DIR) / "ninja")
_STATUS = re.compile(r"\[ninja (\d+)/(\d+)\] ")
_ERROR_LINES = 60

_log = logging.getLogger("modelkiln.nativebuild")


@dataclass(frozen=True)
class Compiler:
    command: str  # as CXX takes it: a program, perhaps with arguments
    machine: str
    version: str

    @classmethod
    def find(cls) -> "Compiler":
        command = os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), "")
        if not command:
            raise ToolError("There is no C++ compiler. Install g++ or clang++, or set CXX.")
        try:
            words = shlex.split(command)
            target, version = _run([*words, "-dumpmachine"]), _run([*words, "--version"])
        except (ToolError, ValueError) as error:
            raise ToolError(
                f"The C++ compiler {command} does not work. Set CXX to g++ or clang++.\n{error}"
            ) from error
        return cls(command, target.partition("-")[0].replace("arm64", "aarch64"), version)

    @property
    def key(self) -> str:
        """Changes with whatever CMake reads only when it first configures a tree."""
        flags = [os.environ.get(name) for name in ("CXXFLAGS", "LDFLAGS")]
        return hash_json([self.command, self.version, flags, sys.executable, _CMAKE])[:12]


def configure(source: Path, tree: Path, compiler: Compiler, settings: Mapping[str, object]) -> None:
    command = [_CMAKE, "-S", str(source), "-B", str(tree), "-GNinja"]
    command += ["--log-level=NOTICE", f"-DCMAKE_MAKE_PROGRAM={_NINJA}"]
    command += [f"-D{name}={value}" for name, value in settings.items()]
    output = _run(command, {"CXX": compiler.command})
    for line in output.splitlines():
        if line.startswith("Skipping ") and not progress.is_shown():
            _log.warning(line)  # a missing tier is a slower program, so even a quiet run says so
        elif line.strip() and not line.startswith("-- "):
            progress.note(line)


def compile_all(tree: Path, jobs: int, title: str) -> None:
    """Run ninja, and pass on the compiler's warnings, each once however many tiers repeat it."""
    steps: list[list[str]] = [[]]  # the lines that each step printed
    with (
        progress.stage(title, total=100) as advance,
        subprocess.Popen(
            [_NINJA, f"-j{jobs}"],
            cwd=tree,
            env={**os.environ, "NINJA_STATUS": "[ninja %f/%t] "},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        done = 0
        for line in process.stdout or ():
            if status := _STATUS.match(line):
                percent = 100 * int(status[1]) // max(1, int(status[2]))
                advance(percent - done)
                done = percent
                steps.append([])
            elif not line.startswith(("ninja: no work to do", "ninja: build stopped")):
                steps[-1].append(line.rstrip("\n"))
    if process.returncode:
        raise ToolError(_failure(tree, steps))
    for warning in dict.fromkeys("\n".join(lines) for lines in steps if lines):
        progress.note(warning)


def install(tree: Path, prefix: Path) -> None:
    _run([_CMAKE, "--install", str(tree), "--prefix", str(prefix)], {"DESTDIR": ""})


def _failure(tree: Path, steps: list[list[str]]) -> str:
    failed = next((lines for lines in steps if lines and lines[0].startswith("FAILED:")), None)
    if failed is None:
        return "\n".join([f"ninja failed in {tree}:", *steps[-1]])
    heading, command, *output = failed
    # Objects are under CMakeFiles/<variant>.<kernel>.dir/, and libraries under <variant>/.
    part = re.search(r"FAILED: (?:\[code=\d+\] )?(?:CMakeFiles/)?(\w*)", heading)
    if len(output) > _ERROR_LINES:
        first = next((i for i, line in enumerate(output) if "error" in line), 0)
        start = max(0, first - _ERROR_LINES // 4)
        shown = output[start : start + _ERROR_LINES]
        output = [*shown, f"({len(output) - len(shown)} more lines; run the command to see them)"]
    return "\n".join(
        [
            f"Building {part[1] if part else ''} failed. The command, run in {tree}:",
            command,
            *output,
        ]
    )


def _run(command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ToolError(f"Cannot run {command[0]}: {error.strerror}.") from error
    if done.returncode:
        said = "\n".join(line for line in done.stdout.splitlines() if line.strip())
        raise ToolError(
            f"{Path(command[0]).name} ended with status {done.returncode}:\n{said}\n"
            f"The command: {shlex.join(command)}"
        )
    return done.stdout
