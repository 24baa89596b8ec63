"""Each command that writes, under kills, Ctrl-C, a full or read-only disk, and a second run."""

import os
import re
import select
import shutil
import signal
from contextlib import contextmanager, suppress

import pytest
from fault_jobs import TIMEOUT

PAGE = 4096


def check_refused(job, done, reason):
    """One sentence that names a lasting path, and nothing changed or left behind."""
    *progress, error = done.said.splitlines()
    assert done.status == 2, done.said
    assert not any("rror" in line or "Traceback" in line for line in progress), done.said
    form = rf"error: Cannot write (?:to the cache )?(\S+): {reason}\.( Set MODELKILN_CACHE .*)?"
    named = re.fullmatch(form, error)
    assert named and named[1].startswith(str(job.folder)) and "staging" not in named[1], error
    assert job.content() == job.versions[job.version]
    assert set(job.names()) <= set(job.tidy)


def check_interrupted(done):
    assert done.status == 130 and "Traceback" not in done.said, done.said
    assert done.said.rstrip().endswith("Interrupted."), done.said


@pytest.mark.slow
def test_a_kill(job):
    for point in job.points(job.kills):
        assert job.harmed(at=point, send=signal.SIGKILL).status == -signal.SIGKILL
        job.check_whole()
        job.recover()


def test_ctrl_c(job):
    for point in job.points(3)[1:]:
        done = job.harmed(at=point, send=signal.SIGINT)
        check_interrupted(done)
        job.check_whole()
        assert not [name for name in job.names() if "modelkiln-" in name], job.events[point]
        job.recover()


@contextmanager
def room(job, pages):
    filler = job.files.parent / "filler"
    try:
        with filler.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - pages * PAGE)
        yield
    finally:
        filler.unlink()


def test_a_full_disk(job):
    """With more room each time, until the command succeeds."""
    if job.server.no_disk:
        pytest.skip(f"no tmpfs can be mounted: {job.server.no_disk}")
    job.words(1 - job.version)  # which may edit an input
    for pages in (0, 4, 16, 4096):
        with room(job, pages):
            done = job.harmed()
        if done.status == 0:
            break
        check_refused(job, done, "No space left on device")
    assert pages
    job.version = 1 - job.version
    job.check_finished()


def test_a_limit_on_the_size_of_files(job):
    check_refused(job, job.harmed(largest=200), "File too large")
    job.recover()


@contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.parametrize("part", ["output", "all"])
def test_a_read_only_destination(job, part):
    job.words(1 - job.version)
    with read_only(job.files / job.output if part == "output" else job.files):
        done = job.harmed()
    check_refused(job, done, "Permission denied")
    assert done.said.count("\n") == 1  # before any work


def test_a_replaced_output_goes_though_a_folder_in_it_is_read_only(jobs):
    job = jobs("export")
    (job.files / "out/onnx").chmod(0o555)
    job.recover()


def test_two_runs_at_once(job):
    """The first stands still with its work half done, while the second does all that it can."""
    server, job.version = job.server, 1 - job.version
    first = job.start(job.version, at=job.halfway(), send=signal.SIGSTOP)
    assert server.wait(first).status == "stopped"
    second = job.start(job.version)
    state = server.wait(second, until="Waiting for another run to")
    os.kill(first, signal.SIGCONT)
    for done in (server.wait(first), server.wait(second) if state.status is None else state):
        assert done.status == 0, done.said
    job.check_finished()


def test_two_modes_written_at_once_are_both_kept(jobs):
    job = jobs("quantize")
    server, words = job.server, ["quantize", job.inputs.bundle, "-o", "both", "--mode"]
    stop = {"at": job.halfway(), "send": signal.SIGSTOP}
    first = server.ask("start", folder=job.folder, words=[*words, "q4"], **stop)
    assert server.wait(first).status == "stopped"
    second = server.ask("start", folder=job.folder, words=[*words, "q8w"])
    waiting = server.wait(second, until=f"Waiting for another run to write {job.folder}/both")
    os.kill(first, signal.SIGCONT)
    assert waiting.status is None
    assert [server.wait(pid).status for pid in (first, second)] == [0, 0]
    graphs = sorted(path.name for path in job.files.glob("both/onnx/*.onnx"))
    shutil.rmtree(job.files / "both")
    assert graphs == ["model_q4.onnx", "model_q8w.onnx"]


def test_a_mount_point_is_refused_before_any_work(jobs, server):
    if server.no_disk:
        pytest.skip(f"no tmpfs can be mounted: {server.no_disk}")
    job = jobs("export")
    shutil.copyfile(job.files / "out/modelkiln.json", mark := job.files.parent / "modelkiln.json")
    words = ["export", job.inputs.model, "-o", server.disk]
    done = server.wait(server.ask("start", folder=job.folder, words=words))
    mark.unlink()
    assert done.status == 2 and done.said.startswith(f"error: {server.disk} is a mount point")


@contextmanager
def compiling(job, gate):
    """Yield a build whose compiler is reading a pipe, which ends when the block does."""
    os.mkfifo(gate)
    words = job.words(1 - job.version)
    (job.files / "project/value.cpp").write_text(
        f'#include "{gate}"\nint stale() {{ return 2; }}\n'
    )
    pid = job.server.ask("start", folder=job.folder, words=words, **job.options)
    while True:
        with suppress(OSError):  # until it has a reader
            writer = os.open(gate, os.O_WRONLY | os.O_NONBLOCK)
            break
        assert job.server.ask("poll", pid=pid)["status"] is None
    with os.fdopen(writer, "w") as file:
        yield pid, file


def test_ctrl_c_ends_the_compilers(jobs, tmp_path):
    job = jobs("native")
    with compiling(job, tmp_path / "gate") as (pid, gate):
        os.kill(pid, signal.SIGINT)
        done = job.server.wait(pid)
        check_interrupted(done)
        watch = select.poll()
        watch.register(gate, select.POLLERR)
        assert watch.poll(1000 * TIMEOUT), "the pipe still has its reader"
    assert job.content() == job.versions[job.version]
    job.recover()


def test_tools_that_outlive_a_kill_do_the_next_build_no_harm(jobs, tmp_path):
    job = jobs("native")
    with compiling(job, tmp_path / "gate") as (pid, _):
        os.kill(pid, signal.SIGKILL)
        job.server.wait(pid)
        job.version = 1 - job.version
        second = job.start(job.version)
        assert job.server.wait(second, until="Waiting for another run to").status is None
    assert job.server.wait(second).status == 0
    job.check_finished()
