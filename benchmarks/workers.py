"""One process for each engine, stopped whenever it is not the one being timed."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from typing import Any, Self

from benchmarks.processes import environment, failure, script


class Worker:
    """Runs a driver in scripts/worker.py. `driver` is `module:Class`, made from `arguments`.

    Thread pools spin for a while after their work, some for long. A stopped process cannot, so no
    engine takes time from the next, and none has to give up spinning while it is timed.
    """

    def __init__(self, driver: str, *arguments: object) -> None:
        self._command = script("worker", driver, json.dumps(arguments, default=os.fspath))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        # In a group of its own, a stopped worker is hung up on by the kernel if we are killed.
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment(),
            process_group=0,
        )
        try:
            self.description: str = self._reply()
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, name: str, *arguments: object) -> Any:
        """Run a task of tasks.py, or else a method of the driver."""
        assert self._process.stdin is not None
        request = json.dumps([name, arguments], default=os.fspath)
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # it has died, and the missing reply will say how
            self._process.stdin.write(request.encode() + b"\n")
            self._process.stdin.flush()
        return self._reply()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reply(self) -> Any:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise failure(self._command, self._process.wait(), self._log)
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return json.loads(line)
