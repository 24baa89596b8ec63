"""The benchmark's workers, and what it charges a command."""

import sys
from pathlib import Path

import pytest
from benchmarks import processes
from benchmarks.processes import BenchmarkError
from benchmarks.sections import costs
from benchmarks.workers import Worker

SPINNER = """
import threading

class Spinner:
    def __init__(self, name):
        print("noise on stdout", flush=True)
        self.description = name
        threading.Thread(target=self.spin, daemon=True).start()

    def spin(self):
        while True:
            pass

    def divide(self, a, b):
        return a / b
"""


def test_a_worker_is_stopped_between_calls_and_its_failure_is_shown(tmp_path, monkeypatch):
    (tmp_path / "spinner.py").write_text(SPINNER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Worker("spinner:Spinner", "busy") as worker:
        assert worker.description == "busy"
        for number in (2, 4):
            assert worker.call("divide", 8, number) == 8 / number
            threads = Path(f"/proc/{worker.pid}/task").glob("*/stat")
            assert {stat.read_text().rpartition(") ")[2][0] for stat in threads} == {"T"}
        with pytest.raises(BenchmarkError, match="ZeroDivisionError"):
            worker.call("divide", 1, 0)
    assert not Path(f"/proc/{worker.pid}").exists()


def python(code):
    return [sys.executable, "-c", code]


def test_conversion_costs_count_temporary_files_and_links_once(tmp_path):
    write = "import os; p = os.environ['TMPDIR'] + '/a'; "
    commands = [
        python(write + "open(p, 'wb').write(bytes(5000)); os.link(p, p + 'b')"),
        python(write + "os.remove(p); os.remove(p + 'b')"),
    ]
    assert costs.measure_commands(commands, tmp_path)["peak_disk_bytes"] == 5000


def test_peak_memory_is_the_commands_own():
    ballast = b"x" * 300_000_000  # a child must not be charged for its parent
    assert processes.run(python("pass")).peak_rss_bytes < 100e6 < len(ballast)
    assert 150e6 < processes.run(python("b'x' * 150_000_000")).peak_rss_bytes < 250e6


def test_a_command_that_fails_or_prints_no_token_is_not_a_result():
    with pytest.raises(BenchmarkError, match=r"status 1:\nbroken"):
        processes.run(python("raise SystemExit('broken')"))
    with pytest.raises(BenchmarkError, match="no token"):
        processes.first_output(python("print()"))
