"""Handing a damaged file to its reader, which must take it or refuse it by name, at little cost."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path
from random import Random

import fuzz_edits
from fuzz_targets import TARGETS

from modelkiln.contract import ModelkilnError

# The samples take milliseconds and kilobytes.
CPU_SECONDS, RESIDENT_BYTES, ADDRESS_BYTES = 20, 256 << 20, 2 << 30


class Hang(BaseException):
    """No `except Exception` of a reader's can hide it."""


class Trial:
    def __init__(self, name, folder, targets=TARGETS):
        self._target = target = targets[name]
        target.write(folder)
        self.path = folder / target.file
        self.sample = self.path.read_bytes()
        target.read(self.path)

    def damage(self, data, seed):
        random = Random(seed)
        for _ in range(random.choice([1, 1, 1, 2, 3])):
            data = (self._target.edit if random.randrange(6) else fuzz_edits.of_bytes)(data, random)
        return data

    def refuses(self, data):
        self.path.write_bytes(data)
        try:
            with bounded():
                self._target.read(self.path)
        except ModelkilnError as error:
            names = self._target.names or (self.path.name,)
            assert any(name in str(error) for name in names), f"It names no file: {error}"
            return True
        return False


@contextmanager
def bounded():
    def hang(*_):
        raise Hang

    limits, peak = resource.getrlimit(resource.RLIMIT_AS), _peak()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if limits[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (mapped + ADDRESS_BYTES, limits[1]))
    handler = signal.signal(signal.SIGPROF, hang)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert _peak() - peak < RESIDENT_BYTES, "It took too much memory."


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
