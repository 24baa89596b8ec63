"""A runner in another process, behind the interface of `_native.Session`. See driver.cpp."""

import itertools
import re
import signal
import struct
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from kernel_plans import ROW

from modelkiln.engine import _native
from modelkiln.engine.runners.abi import NONE

CREATE, STEP, COPY_SLOTS, RELEASE_PAGES, DESTROY = range(5)


class DriverDied(Exception):
    pass


class Driver:
    exact = True

    def __init__(self, command):
        self.command = command
        self._process = None
        self._ids = itertools.count()
        self._open = []

    def session(self, ops, buffer_widths, weights, logits, max_rows, pages, cache_type, threads):
        settings = np.array([*logits, max_rows, pages, cache_type, threads], np.int32)
        number = next(self._ids)
        self.call(CREATE, number, [ops, np.array(buffer_widths, np.int32), settings, weights])
        self._open.append(number)
        return Session(self, number)

    def call(self, request, number, inputs=(), outputs=()):
        """Arrays in `outputs` are sent after the inputs, and overwritten by the reply."""
        if self._process is None:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lives with the process
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
            self._process = subprocess.Popen(self.command, **pipes)
        arrays = [b"" if x is None else bytes(memoryview(x)) for x in (*inputs, *outputs)]
        sized = (struct.pack("=q", len(array)) + array for array in arrays)
        with suppress(BrokenPipeError):  # reading the reply finds out why
            self._process.stdin.write(struct.pack("=2i", request, number) + b"".join(sized))
            self._process.stdin.flush()
        for output in outputs:
            if received := self._receive():
                memoryview(output).cast("B")[:] = received
        (status,), message = struct.unpack("=i", self._receive()), self._receive().decode()
        if status:
            raise _native.Failure(status, message)

    def peak_bytes(self):
        """The most memory that the process has had resident."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10

    def destroy_sessions(self):
        while self._open:
            self.call(DESTROY, self._open.pop())

    def close(self):
        """Raises `DriverDied` unless the process ends well. The next call starts another."""
        process, self._process, self._open = self._process, None, []
        if process is None:
            return
        with self._errors:
            process.communicate()
            self._errors.seek(0)
            errors = self._errors.read().decode(errors="replace")
        if code := process.returncode:
            ending = signal.Signals(-code).name if code < 0 else f"status {code}"
            raise DriverDied(f"{' '.join(map(str, self.command))} ended with {ending}\n{errors}")

    def _receive(self):
        return self._read(*struct.unpack("=q", self._read(8)))

    def _read(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            self.close()
            raise DriverDied("The driver ended in the middle of a request.")
        return data


class Session:
    def __init__(self, driver, number):
        self._driver, self._number = driver, number
        self._adapters = []

    def step(
        self,
        rows,
        indices,
        samplers=None,
        logits=None,
        seconds=None,
        embeddings=None,
        hidden_in=None,
        hidden_out=None,
    ):
        tokens = np.zeros(np.count_nonzero(np.frombuffer(rows, ROW)["sampler"] != NONE), np.int32)
        adapters = [np.array([len(self._adapters)], np.int32), *self._adapters]
        inputs = [*adapters, rows, indices, samplers, embeddings, hidden_in]
        self._driver.call(STEP, self._number, inputs, [logits, hidden_out, tokens, seconds])
        return tokens.tolist()

    def add_adapter(self, data):
        if None not in self._adapters:
            self._adapters.append(None)
        number = self._adapters.index(None)
        self._adapters[number] = data
        return number

    def drop_adapter(self, number):
        self._adapters[number] = None

    def copy_slots(self, pairs):
        self._driver.call(COPY_SLOTS, self._number, [pairs])

    def release_pages(self, first_page):
        self._driver.call(RELEASE_PAGES, self._number, [np.array([first_page], np.int32)])
