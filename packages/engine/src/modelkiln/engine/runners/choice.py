"""Which runner an engine gets."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.contract.loading import Candidate, Unusable, find_candidates, load_first, try_loading
from modelkiln.contract.payloads import installed_folder
from modelkiln.engine import _native
from modelkiln.engine.plan import PLAIN, Plan
from modelkiln.engine.runners import abi

_PROJECT = "modelkiln-engine"  # the name in build.toml
_GPUS = ("cuda", "rocm", "oneapi")


class Runner(_native.Runner):
    asked_as = "auto"  # `name` is the library's own, which may not be its variant's
    candidate: Candidate
    rivals: tuple[Candidate, ...] = ()  # the GPU runners that `auto` prefers, if the engine fits

    @property
    def on_gpu(self) -> bool:
        return _is_gpu(self.candidate)


def available() -> list[str]:
    """The names of the runners that `auto` may take on this machine, in its order."""
    return _names(checked_runner)


def _names(load: Callable[[Candidate], Runner]) -> list[str]:
    names = []
    for candidate in candidates():
        with suppress(Unusable):
            try_loading(candidate, load)
            names.append(candidate.variant.name)
    return list(dict.fromkeys(names))


def load_runner(name: str | None, needed_for: str | None = None) -> Runner:
    """The runner called `name`, else the one that MODELKILN_RUNNER names, else the best CPU tier.

    Whether `auto` takes a GPU depends on the engine, so `sessions.place` settles that.
    With `needed_for`, one that was built for an older interface does not count.
    """
    if name is None:
        name = os.environ.get("MODELKILN_RUNNER") or "auto"
    listed = candidates()
    wanted = [
        one for one in listed if (not _is_gpu(one) if name == "auto" else one.answers_to(name))
    ]
    if not wanted and name == "auto":
        raise RunnerError(f"No CPU runner is installed in {own_folder()}. Install modelkiln again.")
    if not wanted:
        backend = name.partition("_v")[0]
        remedy = f" `invoke build.{backend}` in a checkout installs it." * (backend in _GPUS)
        raise RunnerError(f"There is no runner called {name!r}.{remedy} {_choices()}")
    try:
        found = load_first(
            wanted, partial(open_runner, needed_for=needed_for), named=name != "auto"
        )
    except RunnerError as error:
        raise RunnerError(f"The runner {error} {_choices()}") from error
    runner = found.library
    runner.asked_as = name
    if name == "auto":
        ahead = takewhile(lambda one: one is not runner.candidate, listed)
        runner.rivals = tuple(filter(_is_gpu, ahead))
    return runner


def host_runner(runner: Runner) -> Runner:
    """`runner`, or a CPU tier in place of a GPU's, for work on what lies in the host's memory."""
    return load_runner("auto") if runner.on_gpu else runner


def suited_runner(runner: Runner, plan: Plan, *, speculates: bool = False) -> Runner:
    """`runner`, unless it is too old for this engine. Then the choice is made again."""
    additions = {
        "adapters": plan.limits.max_lora_rank > 0,
        "speculation": speculates,
        "this engine's blocks": any(op.weight and op.weight.blocks != PLAIN for op in plan.ops),
        "this engine's operations": any(op.kind in ("concat", "top_k") for op in plan.ops),
    }
    needed_for = next((name for name, used in additions.items() if used), None)
    if needed_for is None or runner.version >= abi.RUNS_EVERYTHING:
        return runner
    return load_runner(runner.asked_as, needed_for)


def open_runner(candidate: Candidate, needed_for: str | None = None) -> Runner:
    try:
        runner = Runner(os.fsencode(candidate.variant.library))
    except _native.Failure as failure:
        raise OSError(failure.args[1]) from None
    if needed_for and runner.version < abi.RUNS_EVERYTHING:
        raise RunnerError(
            f"{candidate.variant.library} has interface version {runner.version}, and version "
            f"{abi.RUNS_EVERYTHING} is needed for {needed_for}. Build or install it again."
        )
    runner.candidate = candidate
    return runner


def checked_runner(candidate: Candidate) -> Runner:
    """A GPU runner must first answer as the CPU does."""
    runner = open_runner(candidate)
    if runner.on_gpu:
        from modelkiln.engine.runners.placement import check_answers

        check_answers(runner)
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


def _is_gpu(candidate: Candidate) -> bool:
    return candidate.variant.backend != "cpu"


def _choices() -> str:
    """Unchecked, since the check against the CPU itself loads a runner."""
    return f"This machine can run: {', '.join(_names(open_runner)) or 'none'}."
