"""How much memory this process may really use."""

import os
from pathlib import Path

from modelkiln.contract.cpu import cgroup_settings, read_system_file


def memory_budget(root: Path = Path("/")) -> int:
    """The machine's bytes, cut to the tightest cgroup limit. `root` holds proc and sys."""
    installed = meminfo(root, "MemTotal") or [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ]
    return min([*installed, *cgroup_limits(root)])


def meminfo(root: Path, field: str) -> list[int]:
    """That figure of the kernel's in bytes, or nothing where it has none."""
    rows = map(str.split, read_system_file(root / "proc/meminfo").splitlines())
    return [int(row[1]) * 1024 for row in rows if row[:1] == [f"{field}:"]]


def cgroup_limits(root: Path) -> list[int]:
    """In bytes, of each enclosing cgroup that has one (v1 and v2)."""
    limits = cgroup_settings(root, "memory", ("memory.limit_in_bytes",), "memory.max")
    return [int(limit) for limit in limits if limit.isdigit()]
