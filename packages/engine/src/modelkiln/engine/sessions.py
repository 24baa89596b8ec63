"""Opening a plan in a runner."""

import struct
from pathlib import Path

from modelkiln.contract.errors import DamagedFileError, LimitError, RunnerError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import _native
from modelkiln.engine.folders import refuse_draft_alone
from modelkiln.engine.graphs.folders import refuse_graph_engine
from modelkiln.engine.plan import PLAN, Plan
from modelkiln.engine.runners import abi
from modelkiln.engine.scheduler import page_count, step_rows


def refuse_other_engines(folder: Path, manifest: Manifest) -> None:
    """Those that hold no decoder."""
    refuse_graph_engine(folder, manifest)
    refuse_draft_alone(folder, manifest)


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
    try:
        return _native.Session(
            runner,
            b"".join(map(abi.pack_op, plan.ops)),
            plan.buffer_widths,
            weights,
            plan.logits,
            rows or step_rows(plan.limits),
            pages or page_count(plan.limits),
            abi.TYPES[plan.kv_dtype],
            threads,
        )
    except (KeyError, OverflowError, TypeError, struct.error):
        problem = "a field has the wrong type or an unknown value"
    except _native.Failure as failure:
        status, problem = failure.args
        if status == abi.NO_MEMORY:
            raise LimitError(
                f"{folder} does not fit this machine: {problem}. Build it with a smaller "
                "--max-kv-cache-capacity or --max-batch-size."
            ) from None
        if status != abi.INVALID:
            raise RunnerError(f"The runner cannot start {threads} threads: {problem}.") from None
    raise DamagedFileError(f"{folder / PLAN} is damaged: {problem}. Build the engine again.")
