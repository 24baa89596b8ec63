"""An adapter's regular expressions. `re` may backtrack for years, and has no way to be stopped.

So a child process with a limit on its CPU time tries them first. It runs this file as a script.
"""

import json
import re
import resource
import sys
from collections.abc import Collection
from contextlib import suppress

MAX_SECONDS = 5


def may_backtrack(pattern: str) -> bool:
    """With one choice or repeat, there is no other for it to nest in."""
    return sum(map(pattern.count, "*+?{|")) > 1


def too_slow(patterns: Collection[str], names: Collection[str]) -> bool:
    """Whether matching each pattern against each name takes more than `MAX_SECONDS`."""
    import subprocess

    work = json.dumps([MAX_SECONDS, [*patterns], [*names]]).encode()
    command = [sys.executable, "-IS", __file__]
    return subprocess.run(command, input=work, capture_output=True, check=False).returncode < 0


if __name__ == "__main__":
    seconds, given, modules = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    for one in given:
        with suppress(re.error, OverflowError, RecursionError):  # the parent reports these
            for module in modules:
                re.fullmatch(one, module)
