"""The memory budget, on made-up proc and sys folders."""

import pytest

from modelkiln.contract.memory import memory_budget

GIB = 1 << 30


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 64),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/", {"memory.max": 100 * GIB}, 64),
        ("0::/a/b", {"a/b/memory.max": 8 * GIB, "a/memory.max": 4 * GIB}, 4),
        ("5:memory:/job", {"memory/job/memory.limit_in_bytes": 2 * GIB}, 2),
        ("5:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_the_tightest_limit_counts(tmp_path, groups, files, expected):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    texts["proc/self/cgroup"] = groups
    texts["proc/meminfo"] = f"MemTotal: {64 << 20} kB\nMemAvailable: 1000 kB\n"
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert memory_budget(tmp_path) == expected * GIB
