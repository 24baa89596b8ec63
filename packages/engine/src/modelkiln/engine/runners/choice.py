"""Which runner an engine gets."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.contract.loading import Candidate, Unusable, find_candidates, load_first, try_loading
from modelkiln.contract.payloads import installed_folder
from modelkiln.engine import _native
from modelkiln.engine.plan import PLAIN, Plan
from modelkiln.engine.runners import abi

_PROJECT = "modelkiln-engine"  # the name in build.toml


class Runner(_native.Runner):
    asked_as = "auto"  # `name` is the library's own, which may not be its variant's


def available() -> list[str]:
    """The names of the runners that this machine can run. The first is the default."""
    names = []
    for candidate in candidates():
        with suppress(Unusable):
            try_loading(candidate, open_runner)
            names.append(candidate.variant.name)
    return list(dict.fromkeys(names))


def load_runner(name: str | None, needed_for: str | None = None) -> Runner:
    """The runner called `name`, else the one that MODELKILN_RUNNER names, else the best.

    With `needed_for`, one that was built for an older interface does not count.
    """
    if name is None:
        name = os.environ.get("MODELKILN_RUNNER") or "auto"
    wanted = [one for one in candidates() if name == "auto" or one.answers_to(name)]
    if not wanted:
        raise RunnerError(f"There is no runner called {name!r}. {_choices()}")
    try:
        found = load_first(
            wanted, partial(open_runner, needed_for=needed_for), named=name != "auto"
        )
    except RunnerError as error:
        raise RunnerError(f"The runner {error} {_choices()}") from error
    found.library.asked_as = name
    return found.library


def suited_runner(
    runner: _native.Runner, plan: Plan, *, speculates: bool = False
) -> _native.Runner:
    """`runner`, unless it is too old for this engine. Then the choice is made again."""
    additions = {
        "adapters": plan.limits.max_lora_rank > 0,
        "speculation": speculates,
        "this engine's blocks": any(op.weight and op.weight.blocks != PLAIN for op in plan.ops),
        "this engine's operations": any(op.kind in ("concat", "top_k") for op in plan.ops),
    }
    needed_for = next((name for name, used in additions.items() if used), None)
    if needed_for is None or runner.version == abi.VERSION:
        return runner
    return load_runner(runner.asked_as if isinstance(runner, Runner) else None, needed_for)


def open_runner(candidate: Candidate, needed_for: str | None = None) -> Runner:
    try:
        runner = Runner(os.fsencode(candidate.variant.library))
    except _native.Failure as failure:
        raise OSError(failure.args[1]) from None
    if needed_for and runner.version < abi.VERSION:
        raise RunnerError(
            f"{candidate.variant.library} has interface version {runner.version}, and version "
            f"{abi.VERSION} is needed for {needed_for}. Build or install it again."
        )
    return runner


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
