"""How many compilers to run at once."""

from collections.abc import Iterator
from pathlib import Path

from modelkiln.contract.cpu import cgroup_settings, cpu_budget, read_system_file

# A pybind11 module or a file of templated kernels takes 0.3 to 0.8 GB at -O3.
_BYTES_PER_JOB = 1 << 30


def default_jobs(root: Path = Path("/")) -> int:
    """As many as fit both the CPU budget and the memory. `root` holds proc and sys."""
    fitting = (limit // _BYTES_PER_JOB for limit in _memory_limits(root))
    return max(1, min([cpu_budget(root), *fitting]))


def _memory_limits(root: Path) -> Iterator[int]:
    """In bytes: what the machine has free, and the limit of each enclosing cgroup (v1 and v2)."""
    for line in read_system_file(root / "proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            yield int(line.split()[1]) * 1024
    for limit in cgroup_settings(root, "memory", ("memory.limit_in_bytes",), "memory.max"):
        if limit.isdigit():
            yield int(limit)
