"""A file of requests on Ray Data, which places the work, and runs again what a dead worker held."""

import json
import math
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, ModelkilnError, ToolError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine.batch import Demands, Response
from modelkiln.engine.batch_file import Request
from modelkiln.engine.cluster import sizing
from modelkiln.engine.cluster.connection import connected
from modelkiln.engine.limits import DEFAULT_BATCH_SIZE
from modelkiln.engine.prompting import Flags
from modelkiln.engine.speculation.choice import check_speculation

if TYPE_CHECKING:
    from modelkiln.engine.cluster.answering import Job

# A block is the unit of work, and of loss. The engine's batch runs short at the end of each, which
# asks for long blocks; workers should end together, which asks for many.
_MOST_BATCHES_A_BLOCK, _BLOCKS_A_WORKER = 16, 4
_RETRIES = 3  # of one block, so that a request that kills its worker does not do so for ever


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
    with connected(address, "data"):
        from modelkiln.engine.cluster.answering import Job
        from modelkiln.engine.cluster.shipping import Parcel, offering, total_size

        engine, draft = Parcel.engine(folder), Parcel.draft(flags.speculation)
        folders = {flags.adapter: Path(flags.adapter)} if flags.adapter else {}
        folders.update(demands.adapters)
        adapters = {name: Parcel.adapter(path) for name, path in folders.items()}
        nodes, memory = sizing.live_nodes(), total_size(engine, draft, *adapters.values())
        share = sizing.choose_share(nodes, 1, memory, flags.threads, flags.runner, flags.provider)
        workers = max(1, min(share.count(nodes), math.ceil(len(requests) / size)))
        progress.note(f"Running on Ray: {sizing.plural(workers, 'worker')}, each with {share}")
        sizing.note_if_busy(share, 1)
        loading = flags.loading | {"threads": share.threads}
        with offering(f"generate-{uuid.uuid4().hex}") as origin:
            job = Job(origin, engine, draft, adapters, loading, demands, options)
            yield _each_once(_run(job, requests, size, share, workers), len(requests))


def _run(
    job: "Job", requests: list[Request], size: int, share: sizing.Share, workers: int
) -> Iterator[Response]:
    import ray.data

    from modelkiln.engine.cluster.answering import Answerer

    if not requests:
        return
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    batches = math.ceil(len(requests) / size)
    blocks = max(workers * _BLOCKS_A_WORKER, math.ceil(batches / _MOST_BATCHES_A_BLOCK))
    rows = [{"request": pickle.dumps(numbered)} for numbered in enumerate(requests)]
    answers = ray.data.from_items(rows, override_num_blocks=min(blocks, batches)).map_batches(
        Answerer,
        fn_constructor_args=(job,),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
        max_restarts=-1,
        max_task_retries=_RETRIES,
        **share.reserved,
    )
    for block in answers.iter_batches(batch_size=None, prefetch_batches=0):
        for response in map(json.loads, block["response"]):
            if "request_idx" not in response:
                raise ModelkilnError(response["error"])
            yield response


def _each_once(responses: Iterator[Response], count: int) -> Iterator[Response]:
    """Ray Data promises this. A file with a hole in it must not be written if it fails to."""
    missing = set(range(count))
    for response in responses:
        if (index := response["request_idx"]) not in missing:
            raise ToolError(f"Ray Data answered request {index} twice. Run the command again.")
        missing.remove(index)
        yield response
    if missing:
        raise ToolError(f"Ray Data did not answer request {min(missing)}. Run the command again.")
