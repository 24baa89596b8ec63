"""Atomic output: whatever happens, the destination is the old output or the new one."""

import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelkiln.contract import OutputError
from modelkiln.contract.leftovers import temporary_folder
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import MANIFEST, Manifest, list_files
from modelkiln.contract.output import scratch_folder, staged_file, staged_folder

KILLED = """
import os, pathlib, signal, sys
from modelkiln.contract.output import staged_folder
with staged_folder(pathlib.Path(sys.argv[1]), "bundle") as staged:
    (staged / "a").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
KILLED_BETWEEN = """
import os, pathlib, signal, sys
from modelkiln.contract import output
output._RENAME_EXCHANGE = 1 << 20  # as on a file system that cannot swap
def hook(event, paths):
    if event == "os.rename" and str(paths[1]) == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
with output.staged_folder(pathlib.Path(sys.argv[1]), "bundle"):
    pass
"""


def write(destination, kind="bundle", error=None, **files):
    with staged_folder(destination, kind) as staged:
        for name, text in files.items():
            (staged / name).write_text(text)
        if error:
            raise error
        Manifest.write(staged, kind, source={}, options={})


def content(folder):
    return {name: (folder / name).read_text() for name in list_files(folder)}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_new_output_replaces_the_old_and_keeps_added_files(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:  # the kernel refuses unknown flags, as some file systems refuse this one
        monkeypatch.setattr("modelkiln.contract.output._RENAME_EXCHANGE", 1 << 20)
    output = tmp_path / "out"
    write(output, a="1", b="1")
    (output / "notes").mkdir()
    (output / "notes/mine").write_text("mine")
    for _ in range(2):
        write(output, a="2")
        assert content(output) == {"a": "2", "notes/mine": "mine"}
    assert names(tmp_path) == ["out"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_changes_nothing(tmp_path, error):
    write(tmp_path / "out", a="1")
    for destination in (tmp_path / "out", tmp_path / "new/deep/out"):
        with pytest.raises(error):
            write(destination, error=error, a="2")
    assert content(tmp_path / "out") == {"a": "1"}
    assert names(tmp_path) == ["out"]


def test_a_kill_leaves_the_old_output_and_the_next_run_tidies_up(tmp_path):
    output = tmp_path / "out"
    write(output, a="1")
    assert subprocess.run([sys.executable, "-c", KILLED, output]).returncode == -signal.SIGKILL
    assert content(output) == {"a": "1"}
    assert len(names(tmp_path)) == 2
    write(output, a="2")
    assert names(tmp_path) == ["out"]


def test_work_in_progress_is_not_taken_for_a_leftover(tmp_path):
    with scratch_folder(tmp_path / "out") as scratch:
        write(scratch / "part", a="kept")
        write(tmp_path / "out", a="1")
        assert content(scratch / "part") == {"a": "kept"}
    assert names(tmp_path) == ["out"]


def test_parallel_writers_leave_one_whole_output(tmp_path):
    output = tmp_path / "out"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: write(output, **{"a": str(n), f"b{n}": ""}), range(200)))
    winner = content(output)["a"]
    assert content(output) == {"a": winner, f"b{winner}": ""}
    assert names(tmp_path) == ["out"]


def test_what_modelkiln_did_not_write_is_never_replaced(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/a").write_text("mine")
    write(tmp_path / "engine", "engine", a="1")
    write(tmp_path / "added", a="1")
    (tmp_path / "added/b").write_text("mine")
    before = content(tmp_path)
    for name, reason in [
        ("theirs", "did not write it"),
        ("theirs/a", "did not write it"),
        ("theirs/a/below", "Cannot write"),
        ("engine", "is a modelkiln engine"),
        ("added", "b would be replaced"),
    ]:
        with pytest.raises(OutputError, match=reason):
            write(tmp_path / name, a="2", b="2")
    assert content(tmp_path) == before


def test_an_empty_folder_is_filled_and_a_link_is_followed(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", a="1")
    assert (tmp_path / "link").is_symlink()
    assert names(tmp_path / "real") == ["a", MANIFEST]


def test_a_full_disk_names_the_destination(tmp_path):
    with pytest.raises(OutputError, match=r"Cannot write .*out: No space"):
        write(tmp_path / "out", error=OSError(errno.ENOSPC, "No space left on device"))
    assert names(tmp_path) == []


def test_a_file_changes_only_on_success(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), staged_file(path) as staged:
        staged.write_text("half")
        raise ZeroDivisionError
    with staged_file(path) as staged:
        staged.write_text("new")
        assert path.read_text() == "old"
    assert content(tmp_path) == {"file": "new"}
    with pytest.raises(OutputError, match="is a folder"), staged_file(tmp_path):
        pass


def test_an_output_killed_between_two_renames_is_put_back(tmp_path):
    write(tmp_path / "out", a="1")
    killed = subprocess.run([sys.executable, "-c", KILLED_BETWEEN, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL and "out" not in names(tmp_path)
    write(tmp_path / "other", a="2")
    assert names(tmp_path) == ["other", "out"] and content(tmp_path / "out") == {"a": "1"}


def test_a_writer_that_looks_between_anothers_two_renames_is_not_refused(tmp_path, monkeypatch):
    output, aside, read = tmp_path / "out", tmp_path / "aside", Manifest.read
    write(output, a="1")

    def after_the_first_rename(*arguments):
        output.rename(aside)
        monkeypatch.setattr("modelkiln.contract.output.locked", after_the_second)
        return read(*arguments)

    def after_the_second(path):  # the other writer holds this lock for both
        assert path == tmp_path
        monkeypatch.undo()
        aside.rename(output)
        return locked(path)

    monkeypatch.setattr(Manifest, "read", after_the_first_rename)
    write(output, a="2")
    assert content(output) == {"a": "2"} and names(tmp_path) == ["out"]


def test_a_folder_that_goes_while_the_next_is_being_made_is_made_again(tmp_path, monkeypatch):
    output, mkdir = tmp_path / "new/deep/out", Path.mkdir
    (tmp_path / "new").mkdir()

    def after_the_other_run_has_tidied_up(folder, **options):
        monkeypatch.setattr(Path, "mkdir", mkdir)
        (tmp_path / "new").rmdir()
        mkdir(folder, **options)

    monkeypatch.setattr(Path, "mkdir", after_the_other_run_has_tidied_up)
    write(output, a="1")
    assert (output / "a").read_text() == "1"


def test_a_folder_that_can_never_be_made_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", lambda folder, **_: folder.stat())
    with pytest.raises(OutputError, match="new/out: No such file"):
        write(tmp_path / "new/out", a="1")


def test_a_writer_that_waited_outlasts_the_folders_of_one_that_failed(tmp_path, monkeypatch):
    output, waiting = tmp_path / "new/deep/out", threading.Event()
    monkeypatch.setattr("modelkiln.contract.progress.note", lambda _: waiting.set())
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), staged_folder(output, "bundle"):
            second = pool.submit(write, output, a="2")
            assert waiting.wait(60)
            raise ZeroDivisionError
        second.result()
    assert content(output) == {"a": "2"}


def test_a_temporary_folder_removes_those_of_dead_runs(tmp_path):
    (tmp_path / "modelkiln-temporary-dead/files").mkdir(parents=True)
    with temporary_folder(tmp_path) as first, temporary_folder(tmp_path) as second:
        assert names(tmp_path) == sorted([first.parent.name, second.parent.name])
    assert names(tmp_path) == []


def test_a_lock_ends_though_a_child_has_its_descriptor(tmp_path):
    with locked(tmp_path) as descriptor:
        inherited = os.dup(descriptor)
        with pytest.raises(BlockingIOError), locked(tmp_path, wait=False):
            pass
    with locked(tmp_path, wait=False):
        os.close(inherited)
