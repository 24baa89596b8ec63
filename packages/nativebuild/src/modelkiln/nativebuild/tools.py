"""Running CMake and ninja on one tree, and saying what went wrong."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cmake
import ninja

from modelkiln.contract import progress
from modelkiln.contract.cpu import read_system_file
from modelkiln.contract.errors import OutputError, ToolError
from modelkiln.contract.leftovers import discard, sweep
from modelkiln.contract.manifest import hash_json
from modelkiln.nativebuild.processes import Processes, check_room

COMMON = "common"  # the target, and the install component, of what is in no variant's folder

_CMAKE = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
_NINJA = str(Path(ninja.BIN_DIR) / "ninja")
_STATUS = re.compile(r"\[ninja (\d+)/(\d+)\] ")
_CHATTER = ("ninja: no work to do", "ninja: build stopped", "ninja: Jobserver")
_UNUSED = re.compile(
    r"CMake Warning[^\n]*:\s+Manually-specified variables were not used by the project:\n"
    r"((?:\n| +\S+\n)*)"
)
_ERROR_LINES = 60
# A tree has its mark except while a tool changes it, so one that a kill cut short starts again:
# it may hold half a file, and a compiler that outlived the kill may yet write to it.
_MARK, _LIFTED_MARK = "modelkiln-key", "modelkiln-key-lifted"


@dataclass(frozen=True)
class Tree:
    folder: Path
    environment: Mapping[str, str]
    processes: Processes

    def configure_command(self, source: Path, settings: Mapping[str, str]) -> list[str]:
        command = [_CMAKE, "-S", str(source), "-B", str(self.folder), "-GNinja"]
        command += ["--log-level=NOTICE", f"-DCMAKE_MAKE_PROGRAM={_NINJA}"]
        return command + [f"-D{name}={value}" for name, value in settings.items()]

    def configure(
        self, source: Path, settings: Mapping[str, str], fixed: object
    ) -> tuple[list[str], set[str]]:
        """Returns what CMake said, and the settings that nothing read.

        `fixed` stands for all that CMake reads only once, or never forgets. If it has changed,
        the tree starts again.
        """
        key, mark = hash_json([fixed, str(self.folder), _CMAKE]), self.folder / _MARK
        sweep(self.folder.parent)
        if read_system_file(mark) != key:
            self.remove()
        self.folder.mkdir(parents=True, exist_ok=True)
        mark.unlink(missing_ok=True)
        output = self._run(self.configure_command(source, settings))
        mark.write_text(key)
        unused = {name for names in _UNUSED.findall(output) for name in names.split()}
        lines = _UNUSED.sub("", output).splitlines()
        return [line for line in lines if line.strip() and not line.startswith("-- ")], unused

    def remove(self) -> None:
        discard(self.folder)

    def variants(self) -> list[str]:
        return (self.folder / "variants.txt").read_text().split(";")

    def compile(self, make_flags: str, advance: Callable[[int], None]) -> str | None:
        """Build all that can be, and return the first failure. `advance` counts up to 100.

        The compiler's warnings are passed on, each once however many tiers repeat it.
        """
        steps: list[list[str]] = [[]]  # the lines that each step printed
        settings = {"NINJA_STATUS": "[ninja %f/%t] ", "MAKEFLAGS": make_flags}
        command, environment = [_NINJA, "-k0"], {**self.environment, **settings}
        with self._unmarked(), self.processes.started(command, environment, self.folder) as process:
            done = 0
            for line in process.stdout or ():
                if status := _STATUS.match(line):
                    percent = 100 * int(status[1]) // max(1, int(status[2]))
                    advance(percent - done)
                    done = percent
                    steps.append([])
                elif not line.startswith(_CHATTER):
                    steps[-1].append(line.rstrip("\n"))
        advance(100 - done)
        if process.returncode:
            self._check_room(process.returncode, "\n".join(map("\n".join, steps)))
            return self._failure(steps)
        for warning in dict.fromkeys("\n".join(lines) for lines in steps if lines):
            progress.note(warning)
        return None

    def is_built(self, target: str) -> bool:
        status, said = self._ask([_NINJA, "-C", str(self.folder), "-n", target])
        return not status and "no work to do" in said

    def install(self, prefix: Path, components: Sequence[str]) -> None:
        """With no `components`, everything."""
        command = [_CMAKE, "--install", str(self.folder), "--prefix", str(prefix)]
        for options in [["--component", name] for name in components] or [[]]:
            self._run([*command, *options])

    def inputs(self) -> set[Path]:
        """Sources, the headers that were read, and the libraries and scripts that CMake named."""
        tool = [_NINJA, "-C", str(self.folder), "--quiet", "-t"]
        lines = self._run([*tool, "deps"]).splitlines()
        names = {line[4:] for line in lines if line.startswith("    ")}
        names |= set(
            self._run([*tool, "inputs", "--no-shell-escape", "all", "build.ninja"]).splitlines()
        )
        return {Path(os.path.normpath(self.folder / name)) for name in names}

    def _failure(self, steps: list[list[str]]) -> str:
        failed = next((lines for lines in steps if lines and lines[0].startswith("FAILED:")), None)
        if failed is None:
            return "\n".join([f"ninja stopped in {self.folder}:", *steps[-1]])
        _, command, *output = failed
        if len(output) > _ERROR_LINES:
            first = next((i for i, line in enumerate(output) if "error" in line), 0)
            start = max(0, first - _ERROR_LINES // 4)
            shown = output[start : start + _ERROR_LINES]
            output = [*shown, f"({len(output) - len(shown)} more lines; the command shows them)"]
        return "\n".join([f"The command, run in {self.folder}:", command, *output])

    @contextmanager
    def _unmarked(self) -> Iterator[None]:
        """ninja tidies up after an interrupt, so the mark then comes back."""
        lifted = (self.folder / _MARK).replace(self.folder / _LIFTED_MARK)
        try:
            yield
        finally:
            lifted.replace(self.folder / _MARK)

    def _check_room(self, status: int, said: str) -> None:
        try:
            check_room(self.folder, status, said)
        except OutputError:
            self.remove()  # not every tool notices that its file was cut short
            raise

    def _run(self, command: Sequence[str]) -> str:
        status, output = self._ask(command)
        if status:
            self._check_room(status, output)
            said = "\n".join(x for x in output.splitlines() if x.strip() and x[:3] != "-- ")
            raise ToolError(f"The command: {shlex.join(command)}\n{said}")
        return output

    def _ask(self, command: Sequence[str]) -> tuple[int, str]:
        environment = {**self.environment, "DESTDIR": "", "MAKEFLAGS": ""}
        with self.processes.started(command, environment) as process:
            output, _ = process.communicate()
        return process.returncode, output
