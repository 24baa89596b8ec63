"""Opening a plan in a runner."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelkiln.contract.errors import DamagedFileError, InputError, LimitError, RunnerError
from modelkiln.contract.manifest import MANIFEST, Manifest
from modelkiln.engine import _native
from modelkiln.engine.folders import refuse_draft_alone
from modelkiln.engine.graphs.folders import refuse_graph_engine
from modelkiln.engine.plan import PLAN, Plan
from modelkiln.engine.runners import abi
from modelkiln.engine.runners.choice import Runner, suited_runner
from modelkiln.engine.scheduler import page_count, step_rows


def decoder_manifest(folder: Path) -> Manifest:
    """Refuses what is no engine, and an engine that holds no decoder."""
    try:
        manifest = Manifest.read(folder, "engine")
    except InputError as error:
        if (folder / MANIFEST).is_file():
            Manifest.read(folder)  # raises again, unless only the kind is wrong
        raise InputError(
            f"{error} `modelkiln build` makes an engine of a bundle, and `modelkiln run` takes "
            "a Hub id, a checkpoint or a bundle as it is."
        ) from error
    refuse_graph_engine(folder, manifest)
    refuse_draft_alone(folder, manifest)
    return manifest


def place(
    runner: Runner, folder: Path, manifest: Manifest, plan: Plan, draft: object = None
) -> tuple[Runner, Plan]:
    """Where the plan and its `draft` are to run, and the plan with the limits that hold there."""
    runner = suited_runner(runner, plan, speculates=draft is not None)
    if not runner.on_gpu and not runner.rivals:
        return runner, plan
    from modelkiln.engine.runners.placement import on_best_device

    return on_best_device(runner, folder, manifest, plan, draft)


def open_session(
    folder: Path,
    plan: Plan,
    weights: memoryview,
    runner: _native.Runner,
    threads: int,
    rows: int | None = None,
    pages: int | None = None,
) -> _native.Session:
    """By default, with the rows of a step and the pages that the scheduler needs."""
    with _explained(folder, runner, f"start {threads} threads"):
        ops, shape = _ops(plan), _shape(plan, rows, pages)
        return _native.Session(runner, ops, plan.buffer_widths, weights, *shape, threads)


def session_bytes(folder: Path, plan: Plan, weight_bytes: int, runner: _native.Runner) -> int:
    """What `open_session` would take of the runner's device."""
    with _explained(folder, runner, "size the engine"):
        return runner.session_bytes(_ops(plan), plan.buffer_widths, weight_bytes, *_shape(plan))


def _ops(plan: Plan) -> bytes:
    return b"".join(map(abi.pack_op, plan.ops))


def _shape(
    plan: Plan, rows: int | None = None, pages: int | None = None
) -> tuple[tuple[int, int, int], int, int, int]:
    limits, cache = plan.limits, abi.TYPES[plan.kv_dtype]
    return plan.logits, rows or step_rows(limits), pages or page_count(limits), cache


@contextmanager
def _explained(folder: Path, runner: _native.Runner, task: str) -> Iterator[None]:
    try:
        yield
        return
    except (KeyError, OverflowError, TypeError, struct.error):
        problem = "a field has the wrong type or an unknown value"
    except _native.Failure as failure:
        status, problem = failure.args
        gpu = runner.has_device
        if status == abi.NO_MEMORY:
            raise LimitError(
                f"{folder} does not fit {'the device' if gpu else 'this machine'}: {problem}. "
                "Build it with a smaller --max-kv-cache-capacity or --max-batch-size"
                f"{', or name a CPU runner' * gpu}."
            ) from None
        if status != abi.INVALID:
            task = "use its device" if gpu else task
            raise RunnerError(f"The runner cannot {task}: {problem}.") from None
    raise DamagedFileError(f"{folder / PLAN} is damaged: {problem}. Build the engine again.")
