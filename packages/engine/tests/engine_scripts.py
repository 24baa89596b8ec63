"""Python in a process of its own, where a crash or a hang fails only one test."""

import subprocess
import sys
import textwrap


def run_python(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
