"""The hardware under the benchmark. Linux only."""

import os
import platform
from pathlib import Path

from benchmarks.method import THREADS
from benchmarks.processes import BenchmarkError
from benchmarks.results import Machine

_FEATURES = ("avx", "avx2", "avx_vnni", "avx512_vnni", "amx_int8", "asimd", "asimddp", "i8mm")


def describe() -> Machine:
    pairs = (line.partition(":") for line in _read("/proc/cpuinfo").splitlines())
    info = {key.strip(): value.strip() for key, _, value in pairs}
    flags = (info.get("flags") or info.get("Features", "")).split()
    cpu = info.get("model name", platform.machine())
    if "cpu family" in info:
        cpu += f" (family {info['cpu family']}, model {info['model']})"
    policy = _read("/sys/kernel/mm/transparent_hugepage/enabled")
    return Machine(
        cpu=cpu,
        cpus=os.cpu_count() or 1,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        features=[feature for feature in _FEATURES if feature in flags],
        huge_pages=policy.partition("[")[2].partition("]")[0] or "unknown",
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
    )


def confine() -> None:
    """Keep this process and its children to THREADS cores, as not every tool takes a count."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), cpu)
    spare = sorted(os.sched_getaffinity(0) - set(cores.values()))
    chosen = [*cores.values(), *spare][:THREADS]
    if len(chosen) < THREADS:
        raise BenchmarkError(f"The benchmark needs {THREADS} CPUs, and may use {len(chosen)}.")
    os.sched_setaffinity(0, chosen)


def others_cpu_seconds() -> float:
    """A running total of the time that our CPUs gave to other programs, or other guests.

    Only differences mean anything, and only between moments at which no child of ours is alive.
    """
    ours = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    ticks = 0
    for name, *fields in map(str.split, _read("/proc/stat").splitlines()):
        if name in ours:
            user, nice, system, _idle, _waiting, _irq, _soft_irq, stolen = map(int, fields[:8])
            ticks += user + nice + system + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
