"""A file of requests on Ray Data, which places the work on a pool of engines."""

import itertools
import json
import math
import pickle
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, ModelkilnError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine.batch_file import Request
from modelkiln.engine.cluster import sizing
from modelkiln.engine.cluster.connection import connected, failure
from modelkiln.engine.limits import DEFAULT_BATCH_SIZE
from modelkiln.engine.prompting import Flags
from modelkiln.engine.responding import Demands, Response, response_to
from modelkiln.engine.speculation.choice import check_speculation

if TYPE_CHECKING:
    from modelkiln.engine.cluster.answering import Job

# A block is the unit of work, and of loss. The engine's batch runs short at the end of each, which
# asks for long blocks; workers should end together, which asks for many.
_MOST_BATCHES_A_BLOCK, _BLOCKS_A_WORKER = 16, 4
_FRUITLESS_ROUNDS = 3  # in a row, before the requests that remain are given up


@contextmanager
def answering_on_ray(
    address: str,
    folder: Path,
    requests: list[Request],
    demands: Demands,
    options: dict[str, Any],
    flags: Flags,
) -> Iterator[Iterator[Response]]:
    """Yields the responses in any order, each once."""
    if flags.profile is not None:
        raise InputError("--profile traces one process. Leave it out, or --ray.")
    check_speculation(flags.speculation, flags.tree_size)
    limit = Manifest.read(folder, "engine").options.get("max_batch_size", DEFAULT_BATCH_SIZE)
    size = demands.size or limit
    with ExitStack() as session:
        session.enter_context(connected(address, "data"))
        from modelkiln.engine.cluster.answering import Job
        from modelkiln.engine.cluster.shipping import Parcel, offering, total_size

        engine, draft = Parcel.engine(folder), Parcel.draft(flags.speculation)
        folders = {flags.adapter: Path(flags.adapter)} if flags.adapter else {}
        folders.update(demands.adapters)
        adapters = {name: Parcel.adapter(path) for name, path in folders.items()}
        nodes, memory = sizing.live_nodes(), total_size(engine, draft, *adapters.values())
        share = sizing.choose_share(nodes, 1, memory, flags.threads, flags.runner, flags.provider)
        workers = _workers(share, len(requests), size)
        progress.note(f"Running on Ray: {sizing.plural(workers, 'worker')}, each with {share}")
        sizing.note_if_busy(share, 1)
        loading = flags.loading | {"threads": share.threads}
        rounds = itertools.count()

        def run(missing: dict[int, Request], tolerant: bool) -> Iterator[Response]:
            if next(rounds):
                # A failure can leave actors that hold the CPUs for as long as their driver stays.
                session.close()
                session.enter_context(connected(address, "data"))
                if not share.count(sizing.live_nodes()):
                    progress.note("No node that is left has room. This goes on once one joins.")
            origin = session.enter_context(offering(f"generate-{uuid.uuid4().hex}"))
            job = Job(origin, engine, draft, adapters, loading, demands, options)
            return _round(job, missing, size, share, tolerant)

        yield _in_rounds(run, dict(enumerate(requests)))


def _workers(share: sizing.Share, requests: int, size: int) -> int:
    return max(1, min(share.count(sizing.live_nodes()), math.ceil(requests / size)))


def _in_rounds(
    run: Callable[[dict[int, Request], bool], Iterator[Response]], missing: dict[int, Request]
) -> Iterator[Response]:
    """What dead workers held in one round is the next round's dataset.

    Ray's own retry would tie a block to its actor, which never restarts if its node is gone and
    the others are full, and would repeat for ever a request that kills its worker.
    """
    from ray.exceptions import RayError

    total, fruitless = len(missing), 0
    cause = "a worker died"
    while missing and fruitless < _FRUITLESS_ROUNDS:
        before, items = len(missing), list(missing.items())
        # A death also fails the next block, so a fruitless round is tried again from elsewhere.
        start = before * fruitless // _FRUITLESS_ROUNDS
        try:
            # A round that follows one with no answer stops at its first failure, to learn why.
            for response in run(dict(items[start:] + items[:start]), not fruitless):
                if response["request_idx"] in missing:
                    del missing[response["request_idx"]]
                    yield response
        except RayError as error:
            cause = str(error)
        fruitless = fruitless + 1 if len(missing) == before else 0
        if missing and fruitless < _FRUITLESS_ROUNDS:
            progress.note(
                f"A worker failed. Running {sizing.plural(len(missing), 'request')} again."
            )
    if missing and len(missing) == total:
        raise failure(cause)
    for index in missing:
        yield response_to(index, failure(cause))


def _round(
    job: "Job", requests: dict[int, Request], size: int, share: sizing.Share, tolerant: bool
) -> Iterator[Response]:
    import ray.data

    from modelkiln.engine.cluster.answering import Answerer

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.max_errored_blocks = -1 if tolerant else 0
    context.execution_no_progress_timeout_s = -1  # a large model's block, or a busy cluster
    workers, batches = _workers(share, len(requests), size), math.ceil(len(requests) / size)
    blocks = max(workers * _BLOCKS_A_WORKER, math.ceil(batches / _MOST_BATCHES_A_BLOCK))
    step = size * math.ceil(batches / blocks)
    numbered = list(requests.items())
    rows = [
        {"block": pickle.dumps(numbered[at : at + step])} for at in range(0, len(numbered), step)
    ]
    # A block that was queued at a worker would be lost with it, or wait while others were idle.
    pool = ray.data.ActorPoolStrategy(
        min_size=1, initial_size=workers, max_size=workers, max_tasks_in_flight_per_actor=1
    )
    with warnings.catch_warnings(action="ignore"):  # that Ray 2.64 drops max_restarts
        answers = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            Answerer,
            fn_constructor_args=(job,),
            batch_size=1,
            compute=pool,
            max_restarts=0,
            **share.reserved,
        )
    for block in answers.iter_batches(batch_size=None, prefetch_batches=0):
        for response in map(json.loads, block["response"]):
            if "request_idx" not in response:
                raise ModelkilnError(response["error"])
            yield response
