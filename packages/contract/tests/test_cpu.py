"""The CPU budget, on /proc and /sys trees laid out as the kernel lays them out."""

import os
import subprocess
import sys

import pytest

from modelkiln.contract import InputError
from modelkiln.contract.cpu import core_budget, cpu_budget, thread_count


def machine(root, monkeypatch, files, cpus=range(64)):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: set(cpus))
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "12800000 100000"}, 64),
        ("0::/a/b:c", {"a/cpu.max": "150000 50000", "a/b:c/cpu.max": "800000 100000"}, 3),
        ("0::/a", {"other/cpu.max": "100000 100000"}, 64),
        ("4:cpu,cpuacct:/a\n3:memory:/a", v1("cpu,cpuacct/a", "400000"), 4),
        ("4:cpu,cpuacct:/docker/id", v1("cpu,cpuacct", "200000"), 2),  # mounted at its own group
        ("4:cpuacct,cpu:/docker/id", v1("cpu", "200000"), 2),  # the mount has another spelling
        ("4:cpu:/", v1("cpu", "-1"), 64),
    ],
)
def test_the_tightest_quota_counts(tmp_path, monkeypatch, groups, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    root = machine(tmp_path, monkeypatch, files | {"proc/self/cgroup": groups})
    assert cpu_budget(root) == core_budget(root) == expected


def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch):
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
        for cpu in range(8)
    }
    root = machine(tmp_path, monkeypatch, files, cpus=[0, 1, 2, 4, 5])
    assert (cpu_budget(root), core_budget(root)) == (5, 3)


def test_a_real_affinity_mask_is_honoured():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from modelkiln.contract.cpu import thread_count;"
        "print(thread_count(None), thread_count(8))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1 8\n"


@pytest.mark.parametrize("threads", [0, -1, 1025, 2.0, True, "2"])
def test_a_wrong_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="threads must be from 1 to 1024"):
        thread_count(threads)
