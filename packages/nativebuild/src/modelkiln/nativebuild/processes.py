"""The CMake and ninja processes of one build."""

import errno
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.contract.output import NO_ROOM, cannot_write

_NEARLY_FULL = 1 << 16  # bytes


@dataclass
class Processes:
    """Each has the project's `lock` as its input, and so holds it even if this process is killed.

    What they start does not, since a compiler cache's server may live for hours.
    """

    lock: int = subprocess.DEVNULL
    _running: set["subprocess.Popen[str]"] = field(default_factory=set)
    _guard: threading.Lock = field(default_factory=threading.Lock)
    _stopped: bool = False

    @contextmanager
    def started(
        self, command: Sequence[str], environment: Mapping[str, str], folder: Path | None = None
    ) -> Iterator["subprocess.Popen[str]"]:
        """Waits for it when the block ends. Raises CancelledError once the build is stopped."""
        with self._guard:
            self._check()
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **environment},
                stdin=self.lock,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            self._running.add(process)
        try:
            with process:
                yield process
        finally:
            with self._guard:
                self._running.remove(process)
        self._check()

    def stop(self) -> None:
        """ninja passes the signal on to its compilers, and removes their unfinished files."""
        with self._guard:
            self._stopped = True
            for process in self._running:
                process.terminate()

    def _check(self) -> None:
        if self._stopped:
            raise CancelledError


def check_room(folder: Path, status: int, said: str) -> None:
    """Raise if a tool that was writing in `folder` failed for want of space. Not all say so."""
    places = [folder, Path(tempfile.gettempdir())]  # a compiler's own files go to the second
    free = {place: shutil.disk_usage(place).free for place in places if place.exists()}
    if status == -signal.SIGXFSZ or (signal.strsignal(signal.SIGXFSZ) or "SIGXFSZ") in said:
        raise cannot_write(folder, errno.EFBIG)
    for code in NO_ROOM:
        if re.search(rf": '?{os.strerror(code)}'?$", said, re.MULTILINE):
            raise cannot_write(min(free, key=free.__getitem__), code)
    if free.get(folder, _NEARLY_FULL) < _NEARLY_FULL:
        raise cannot_write(folder, errno.ENOSPC)
