"""Running other programs, and what they cost."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

Argv = Sequence[str | Path]

_ROOT = Path(__file__).resolve().parent.parent
_LOG_TAIL = 3000

# No peer may report its use to its maker, or spend measured time on trying.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class BenchmarkError(Exception):
    """A measurement cannot be made, or would not be valid."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_rss_bytes: int  # mapped files included


def environment() -> dict[str, str]:
    search = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **NO_TELEMETRY, "HF_HUB_OFFLINE": "1", "PYTHONPATH": search}


def script(name: str, *arguments: str | Path) -> Argv:
    return [sys.executable, "-m", f"benchmarks.scripts.{name}", *arguments]


def modelkiln(*arguments: str | Path) -> Argv:
    """The `modelkiln` command of this interpreter's environment."""
    program = Path(sysconfig.get_path("scripts")) / "modelkiln"
    if not program.exists():
        raise BenchmarkError(f"{program} does not exist. Install modelkiln beside the peers.")
    return [program, *arguments]


def run(command: Argv, variables: Mapping[str, str] = {}) -> Cost:
    with tempfile.TemporaryFile() as log:
        done = subprocess.run(
            script("cost", *command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**environment(), **variables},
        )
        if done.returncode:
            raise failure(command, done.returncode, log)
    seconds, peak = done.stdout.split()
    return Cost(float(seconds), int(peak))


def first_output(command: Argv) -> float:
    """Seconds from the start of the process to its first byte on stdout."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment()
        ) as process:
            assert process.stdout is not None
            first = process.stdout.read(1)
            seconds = time.perf_counter() - start
            output = (first + process.stdout.read()).decode(errors="replace")
        if process.returncode:
            raise failure(command, process.returncode, log)
    if not first.strip():
        raise BenchmarkError(f"`{shlex.join(map(str, command))}` began with no token: {output!r}")
    return seconds


def failure(command: Argv, status: int, log: IO[bytes]) -> BenchmarkError:
    log.seek(0)
    tail = log.read()[-_LOG_TAIL:].decode(errors="replace")
    return BenchmarkError(f"`{shlex.join(map(str, command))}` ended with status {status}:\n{tail}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
