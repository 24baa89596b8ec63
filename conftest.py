"""What every test run shares. `--per-file N` is for one that repeats tests elsewhere."""

import os
import sys
from itertools import groupby

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import, in collection


@pytest.fixture(autouse=True)
def _unsaid_warnings():
    """A process says each warning once, so an earlier test could have used it up."""
    if progress := sys.modules.get("modelkiln.contract.progress"):
        progress.warn.cache_clear()


def pytest_addoption(parser):
    parser.addoption(
        "--per-file", type=int, metavar="N", help="run N tests of each file, spread over it"
    )


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("per_file")) is None:
        return
    kept = []
    for _, group in groupby(items, key=lambda item: item.path):
        tests = list(group)
        kept += dict.fromkeys(tests[place * len(tests) // most] for place in range(most))
    chosen = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = kept
