import os
import subprocess
from functools import partial
from itertools import accumulate, product
from pathlib import Path

import ninja
import pytest

from modelkiln.contract.cpu import cpu_budget
from modelkiln.nativebuild.jobs import default_jobs, run_together, share

GIB = 1 << 30


@pytest.mark.parametrize(
    ("cgroup", "files", "jobs", "gpu_jobs"),
    [
        ("0::/a/b", {}, 64, 64),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 4 * GIB}, 4, 2),
        ("0::/", {"cpu.max": "200000 100000", "memory.max": 4 * GIB}, 2, 2),
        ("0::/", {"memory.max": GIB // 2}, 1, 1),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 3 * GIB}, 3, 1),
        ("0::/", {"../../../proc/meminfo": f"MemAvailable: {5 << 20} kB"}, 5, 2),
    ],
)
def test_jobs_fit_the_cpus_and_the_memory(tmp_path, monkeypatch, cgroup, files, jobs, gpu_jobs):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    assert cpu_budget(tmp_path) == 64
    for name, value in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True, exist_ok=True)
    assert default_jobs(tmp_path) == jobs
    assert default_jobs(tmp_path, gpu=True) == gpu_jobs


def test_jobs_times_compiler_threads_fit_the_budget():
    for slots, sources, flags in product((1, 2, 3, 8, 64), (1, 2, 40), ("", "-t4", "--threads 0")):
        budget = share(slots, sources, 7, flags)
        running = min(sources, budget.jobs)
        assert budget.jobs >= 1
        assert running * budget.nvcc_threads + (budget.jobs - running) <= slots
    assert share(64, 2, 7).nvcc_threads == 7
    assert share(64, 40, 7, "-O3 --threads=4").nvcc_threads == 4


@pytest.mark.parametrize("jobs", [1, 2, 5])
def test_several_ninjas_share_one_budget(tmp_path, jobs):
    log, together = tmp_path / "log", min(jobs, 2)
    # The first step waits for another to begin, however late that is started.
    wait = f"timeout 300 sh -c 'until [ `wc -l < {log}` -ge {together} ]; do sleep 0.01; done'"
    command = f"echo 1 >> {log}; {wait}; sleep 0.1; echo -1 >> {log}; touch $out"

    def task(name, make_flags):
        (tmp_path / name).mkdir()
        rule = f"rule step\n command = {command}\n"
        steps = "".join(f"build {step}: step\n" for step in "wxyz")
        (tmp_path / name / "build.ninja").write_text(rule + steps)
        environment = os.environ | {"MAKEFLAGS": make_flags}
        subprocess.run([Path(ninja.BIN_DIR) / "ninja"], cwd=tmp_path / name, env=environment)

    run_together([partial(task, name) for name in "abc"], jobs)
    running = list(accumulate(map(int, log.read_text().split())))
    assert len(running) == 24
    assert together <= max(running) <= jobs
