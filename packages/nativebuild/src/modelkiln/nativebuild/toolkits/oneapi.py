"""icpx, from Intel's installer or from conda. CXX is never taken in its place."""

import os
from pathlib import Path

from modelkiln.contract.errors import ToolError
from modelkiln.nativebuild.toolkits.toolkit import (
    MissingToolkit,
    Toolkit,
    ask,
    first_program,
    folders_with,
    version_in,
)

USUAL_ROOT = Path("/opt/intel/oneapi")

_PLACES = ("compiler/latest/bin/icpx", "compiler/latest/linux/bin/icpx", "bin/icpx")
_MARK = "MODELKILN_SETVARS_DONE"
_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")


def find() -> Toolkit:
    given = os.environ.get("ONEAPI_ROOT")
    root = Path(given).absolute() if given else USUAL_ROOT
    environment = _set_variables(root / "setvars.sh")
    on_path = first_program(["icpx"], environment.get("PATH"))
    icpx = first_program(root / place for place in _PLACES)
    if on_path and (root in Path(on_path).parents or not (given or icpx)):
        icpx = on_path  # setvars.sh may have been told to take another version than the latest
    if icpx is None and given:
        raise MissingToolkit(
            f"ONEAPI_ROOT is {given}, which has no icpx. "
            "Install the DPC++ compiler there, or unset it."
        )
    if icpx is None:
        raise MissingToolkit(
            f"There is no icpx in {USUAL_ROOT} or on PATH. Install oneAPI, or set ONEAPI_ROOT."
        )
    version = version_in(ask([icpx, "--version"], environment)[1], r"Compiler (\d+[.\d]+)", icpx)
    # Intel's installer gives each component, such as TBB and UMF, a folder of its own.
    searched = environment.get("LD_LIBRARY_PATH", os.getenv("LD_LIBRARY_PATH", ""))
    parts = [path for path in map(Path, searched.split(os.pathsep)) if root in path.parents]
    runtime_dirs = folders_with("lib*.so*", [Path(icpx).resolve().parents[1] / "lib", *parts])
    return Toolkit(icpx, version, "oneapi", runtime_dirs, {"CMAKE_CXX_COMPILER": icpx}, environment)


def _set_variables(script: Path) -> dict[str, str]:
    """What the script changes in the environment."""
    if not script.is_file():
        return {}
    # It reads the arguments of the shell that sources it, and needs --force to run a second time.
    shell = f'set -- --force; . "$0" && printf "\\0{_MARK}\\0" && env -0'
    works, said = ask(["bash", "-c", shell, str(script)])
    printed, _, listing = said.partition(f"\0{_MARK}\0")
    if not works or not listing:
        raise ToolError(f"{script} failed:\n{printed.strip()}")
    pairs = (entry.partition("=")[::2] for entry in listing.split("\0") if entry)
    return {
        name: value
        for name, value in pairs
        if os.environ.get(name) != value and name not in _SHELL_VARIABLES
    }
