"""How many CPUs this process may really use."""

import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path, PurePosixPath

from modelkiln.contract.errors import InputError

MAX_THREADS = 1024


def cpu_budget(root: Path = Path("/")) -> int:
    """The affinity mask's CPUs, cut to the tightest cgroup quota. `root` holds proc and sys."""
    return max(1, min([len(_allowed_cpus()), *(int(quota) for quota in _quotas(root))]))


def core_budget(root: Path = Path("/")) -> int:
    """The budget, with a core's hardware threads counted once: they share its vector units."""
    topology = root / "sys/devices/system/cpu"
    cores = {
        _read(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in _allowed_cpus()
    }
    return min(len(cores), cpu_budget(root))


def thread_count(requested: int | None) -> int:
    """`requested` once checked, or else a thread for each core of the budget."""
    if requested is None:
        return min(core_budget(), MAX_THREADS)
    if type(requested) is not int or not 1 <= requested <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {requested!r}.")
    return requested


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in CPUs, of this process's cgroup and of each above it (v1 and v2)."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        # A v1 mount may list its controllers in another order, and then has a link named cpu.
        mounts = {controllers, "cpu"} if controllers else {""}
        for mount, level in product(mounts, (group, *group.parents)):
            folder = root / "sys/fs/cgroup" / mount / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
