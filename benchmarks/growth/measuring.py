"""What one job costs."""

import contextlib
import io
import os
import re
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from benchmarks.growth.cases import CASES, Inputs, Work

WARM_UP_SIZE = 2


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost(name: str, inputs: Inputs, size: int) -> Cost:
    """For a process of its own, where no earlier job has left free memory."""
    work = _warm(name, inputs, size)
    held, start = _megabytes("VmRSS"), time.process_time()
    _quietly(work)
    return Cost(time.process_time() - start, _megabytes("VmHWM") - held)


def lines(name: str, inputs: Inputs, size: int) -> Counter[str]:
    return count_lines(_warm(name, inputs, size))


def count_lines(work: Work, prefix: str = "") -> Counter[str]:
    """The lines that each Python function runs, on any thread, if its name starts so."""
    counts: Counter[CodeType] = Counter()

    def trace(frame: FrameType, event: str, _argument: object) -> Any:
        if event == "call" and not frame.f_code.co_qualname.startswith(prefix):
            return None
        counts[frame.f_code] += event == "line"
        return trace

    earlier = sys.gettrace(), threading.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        _quietly(work)
    finally:
        sys.settrace(earlier[0])
        threading.settrace(earlier[1])
    named: Counter[str] = Counter()
    for code, count in counts.items():
        named[f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"] += count
    return named


def _warm(name: str, inputs: Inputs, size: int) -> Work:
    os.environ["MODELKILN_CACHE"] = str(inputs.output())  # or calibration would be reused
    _quietly(CASES[name].prepare(inputs, WARM_UP_SIZE))
    os.environ["MODELKILN_CACHE"] = str(inputs.output())
    return CASES[name].prepare(inputs, size)


def _quietly(work: Work) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        work()


def _megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6
