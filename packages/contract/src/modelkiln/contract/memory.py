"""How much memory this process may really use."""

import os
from pathlib import Path

from modelkiln.contract.cpu import cgroup_settings, read_system_file


def memory_budget(root: Path = Path("/")) -> int:
    """The machine's bytes, cut to the tightest cgroup limit. `root` holds proc and sys."""
    limits = cgroup_settings(root, "memory", ("memory.limit_in_bytes",), "memory.max")
    return min([_installed(root), *(int(limit) for limit in limits if limit.isdigit())])


def _installed(root: Path) -> int:
    for line in read_system_file(root / "proc/meminfo").splitlines():
        if line.startswith("MemTotal:"):
            return int(line.split()[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
