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
        read_system_file(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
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
    """Each enclosing cgroup's quota, in CPUs."""
    for text in cgroup_settings(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max"):
        match text.split():
            case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                yield int(quota) / int(period)


def cgroup_settings(root: Path, controller: str, v1: tuple[str, ...], v2: str) -> Iterator[str]:
    """The text of the files `v1`, or of `v2`, in this process's cgroup and in each above it."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        # A v1 mount may list its controllers in another order, and then has a link for each.
        mounts, files = ({controllers, controller}, v1) if controllers else ({""}, (v2,))
        for mount, level in product(mounts, (group, *group.parents)):
            yield " ".join(
                read_system_file(root / "sys/fs/cgroup" / mount / level / file) for file in files
            )


def read_system_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
