"""The engine's own tests of its runners, each with the `runner` of conftest.py.

A module of them becomes a class here. Its `pytestmark`, which names the runners of this machine,
stays behind.
"""

import importlib

from tier_targets import ENGINE

for _path in [
    *sorted(ENGINE.glob("tests/test_kernel_*.py")),
    ENGINE / "tests/test_runner_checks.py",
]:
    _members = vars(importlib.import_module(_path.stem)).items()
    _tests = {name: staticmethod(test) for name, test in _members if name.startswith("test_")}
    _name = _path.stem.title().replace("_", "")
    globals()[_name] = type(_name, (), _tests)
