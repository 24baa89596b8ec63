"""Which runner an engine gets."""

import os
from contextlib import suppress
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.contract.loading import Candidate, Unusable, find_candidates, load_first, try_loading
from modelkiln.contract.payloads import installed_folder
from modelkiln.engine import _native

_PROJECT = "modelkiln-engine"  # the name in build.toml


def available() -> list[str]:
    """The names of the runners that this machine can run. The first is the default."""
    names = []
    for candidate in candidates():
        with suppress(Unusable):
            try_loading(candidate, open_runner)
            names.append(candidate.variant.name)
    return list(dict.fromkeys(names))


def load_runner(name: str | None) -> _native.Runner:
    """The runner called `name`, else the one that MODELKILN_RUNNER names, else the best."""
    if name is None:
        name = os.environ.get("MODELKILN_RUNNER") or "auto"
    wanted = [one for one in candidates() if name == "auto" or one.answers_to(name)]
    if not wanted:
        raise RunnerError(f"There is no runner called {name!r}. {_choices()}")
    try:
        return load_first(wanted, open_runner, named=name != "auto").library
    except RunnerError as error:
        raise RunnerError(f"The runner {error} {_choices()}") from error


def open_runner(candidate: Candidate) -> _native.Runner:
    try:
        return _native.Runner(os.fsencode(candidate.variant.library))
    except _native.Failure as failure:
        raise OSError(failure.args[1]) from None


def candidates() -> list[Candidate]:
    """Each folder on MODELKILN_RUNNER_PATH in turn, then the installed ones, fastest first."""
    listed: list[Candidate] = []
    for entry in filter(None, os.environ.get("MODELKILN_RUNNER_PATH", "").split(os.pathsep)):
        if not (found := find_candidates(Path(entry))):
            raise RunnerError(f"MODELKILN_RUNNER_PATH names {entry}, which holds no runners.")
        listed += found
    try:
        packed = find_candidates(installed_folder(_PROJECT))
    except ModelkilnError as error:
        progress.warn(f"Passing over the installed payloads. {error}")
        packed = []
    installed = [*packed, *find_candidates(own_folder())]
    return listed + sorted(installed, key=lambda candidate: -candidate.variant.priority)


def own_folder() -> Path:
    """The CPU tiers that came in the wheel."""
    return Path(_native.__file__).resolve().parent / "runners"


def _choices() -> str:
    return f"This machine can run: {', '.join(available()) or 'none'}."
