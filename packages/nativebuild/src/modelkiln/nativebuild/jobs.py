"""How many compilers to run at once, and sharing that number among several ninjas."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from modelkiln.contract.cpu import cpu_budget
from modelkiln.contract.leftovers import temporary_folder
from modelkiln.contract.memory import cgroup_limits, meminfo

# A pybind11 module or a file of templated kernels takes 0.3 to 0.8 GB at -O3. A device compiler
# also reads its toolkit's headers, so it is given twice as much.
_BYTES_PER_JOB = 1 << 30
_MOST_TOKENS = 4096  # the least that a pipe holds
_THREADS_FLAG = re.compile(r"(?:^|\s)(?:--threads|-t)[=\s]*(\d+)")


@dataclass(frozen=True)
class Budget:
    jobs: int
    nvcc_threads: int = 1


def default_jobs(root: Path = Path("/"), *, gpu: bool = False) -> int:
    """As many as fit both the CPU budget and the memory. `root` holds proc and sys."""
    fitting = (limit // (_BYTES_PER_JOB * (2 if gpu else 1)) for limit in _memory_limits(root))
    return max(1, min([cpu_budget(root), *fitting]))


def share(slots: int, cuda_sources: int = 0, architectures: int = 1, flags: str = "") -> Budget:
    """Jobs and nvcc's threads, such that any mix of running compilers fits in `slots`.

    nvcc compiles one architecture on each thread. It gets those that its files could not keep
    busy as jobs, up to half of all, or as many as the user's `flags` ask for.
    """
    if not cuda_sources:
        return Budget(slots)
    threads = min(architectures, slots // (2 * cuda_sources))
    if asked := _THREADS_FLAG.findall(flags):
        threads = min(int(asked[-1]) or slots, slots)  # to nvcc, 0 means every CPU of the host
    threads = max(1, threads)
    if cuda_sources * threads <= slots:
        return Budget(slots - cuda_sources * (threads - 1), threads)
    return Budget(slots // threads, threads)


def run_together(
    tasks: Sequence[Callable[[str], None]], jobs: int, stop: Callable[[], None] = lambda: None
) -> None:
    """Run each task, with the MAKEFLAGS that keep all of their ninjas within `jobs` together.

    Under make's jobserver protocol a ninja runs one job for free, and takes a token from a pipe
    for each further one. So each worker stands for one job, and becomes a token when it ends.
    `stop` ends the running tasks, after an interrupt.
    """
    waiting: SimpleQueue[Callable[[str], None]] = SimpleQueue()
    for task in tasks:
        waiting.put(task)
    workers = min(jobs, len(tasks))

    def work(pipe: int, flags: str) -> None:
        try:
            for task in _drained(waiting):
                task(flags)
        finally:
            os.write(pipe, b"+")

    with _token_pipe() as (pipe, path), ThreadPoolExecutor(workers) as pool:
        os.write(pipe, b"+" * (min(jobs, _MOST_TOKENS) - workers))
        flags = f"-j{jobs} --jobserver-auth=fifo:{path}"
        try:
            for done in [
                pool.submit(copy_context().run, work, pipe, flags) for _ in range(workers)
            ]:
                done.result()
        finally:
            list(_drained(waiting))  # nothing more is started
            stop()


def _drained(queue: SimpleQueue[Callable[[str], None]]) -> Iterator[Callable[[str], None]]:
    while True:
        try:
            yield queue.get_nowait()
        except Empty:
            return


@contextmanager
def _token_pipe() -> Iterator[tuple[int, Path]]:
    # MAKEFLAGS cannot quote.
    parent = Path("/tmp") if re.search(r"\s", tempfile.gettempdir()) else None
    with temporary_folder(parent) as folder:
        path = folder / "jobs"
        os.mkfifo(path)
        pipe = os.open(path, os.O_RDWR)
        try:
            yield pipe, path
        finally:
            os.close(pipe)


def _memory_limits(root: Path) -> list[int]:
    return [*meminfo(root, "MemAvailable"), *cgroup_limits(root)]
