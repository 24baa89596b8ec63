"""What every command shares: errors, exit statuses and progress."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from modelkiln.contract import progress
from modelkiln.contract.command import print_path

PROGRAM = """
from modelkiln.contract import InputError, progress
from modelkiln.contract.command import make_app

ERRORS = {
    "user": InputError("No model \\x1b[2J. Check the name."),
    "system": PermissionError(13, "Permission denied", "out"),
    "bug": KeyError("oops"),
    "interrupt": KeyboardInterrupt(),
}

def work(error: str = "") -> None:
    with progress.stage("Firing [red]", 2) as advance:
        advance(2)
        if error:
            raise ERRORS[error]
    print("result")

make_app("A test.", {"work": work})()
"""
COMMAND = [sys.executable, "-c", PROGRAM]


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("given", "seen"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_onnxruntime_reports_nothing_home_unless_the_user_says_so(given, seen):
    program = "import os" + PROGRAM.replace('"result"', 'os.environ["ORT_DISABLE_TELEMETRY"]')
    others = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    printed = subprocess.check_output([sys.executable, "-c", program], env=others | given)
    assert printed.decode().strip() == seen


def test_results_go_to_stdout_and_progress_to_stderr():
    done, quiet = run(), run("--quiet")
    assert (done.returncode, done.stdout) == (0, "result\n")
    assert done.stderr.startswith("Firing [red] ...\nFiring [red]: done in ")
    assert (quiet.stdout, quiet.stderr) == ("result\n", "")


@pytest.mark.parametrize(
    ("error", "message"),
    [("user", r"No model \x1b[2J. Check the name."), ("system", "out: Permission denied.")],
)
def test_a_mistake_is_one_line_and_status_2(error, message):
    done = run("--error", error, "--quiet")
    assert (done.returncode, done.stdout, done.stderr) == (2, "", f"error: {message}\n")


def test_debug_adds_the_traceback_and_escapes_it_too():
    done = run("--error", "user", "--debug")
    assert done.returncode == 2
    assert "Traceback" in done.stderr
    assert "done in" not in done.stderr
    assert "\x1b" not in done.stderr


def test_a_bug_or_an_interrupt_is_not_passed_off_as_a_mistake():
    bug, interrupt = run("--error", "bug"), run("--error", "interrupt", "--quiet")
    assert bug.returncode == 1
    assert "KeyError: 'oops'" in bug.stderr
    assert (interrupt.returncode, interrupt.stderr.strip()) == (130, "Interrupted.")


def test_a_path_is_escaped_for_a_terminal_and_exact_for_a_script(capsys, monkeypatch):
    print_path(path := Path("out\x1b[2J"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_path(path)
    assert capsys.readouterr().out.split() == [str(path), r"out\x1b[2J"]


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(COMMAND, stdout=subprocess.PIPE, stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux reports that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
        os.close(ours)
        assert child.stdout.read() == b"result\n"
    assert b"100%" in shown
    assert b"Firing [red]: done" in shown


def test_library_calls_are_silent(capsys):
    with progress.shown():
        progress.note("seen")
    with progress.stage("Unseen", 1) as advance:
        advance(1)
        progress.note("unseen")
    assert capsys.readouterr() == ("", "seen\n")
