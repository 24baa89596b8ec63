"""`generate --input-file`: from a file of requests to a file of responses."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.command import print_path
from modelkiln.contract.errors import InputError, ModelkilnError, OutputError
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import write_json
from modelkiln.engine.batch_file import OPTIONS, Batch, Request, is_jsonl, read_batch
from modelkiln.engine.profiling import traced
from modelkiln.engine.prompting import Flags, announce
from modelkiln.engine.responding import Demands, Response, respond


def run_batch(
    folder: Path, input_file: Path, output_file: Path, flags: Flags, ray: str | None = None
) -> None:
    """A request that fails gets an `error` in its response. That is raised once all are written.

    `ray` is the address of the cluster that is to do the work.
    """
    if flags.image:
        raise InputError("--image is for a PROMPT. In a file, put each image in its message.")
    if flags.as_json:
        raise InputError("--json is for a PROMPT. The output file is JSON already.")
    batch = read_batch(input_file, flags.raw)
    work = (folder, batch.requests, Demands.of(batch, input_file), _options(batch, flags), flags)
    _check_output(output_file)
    if ray is None:
        answering = _answering(*work)
    else:
        from modelkiln.engine.cluster.batches import answering_on_ray

        answering = answering_on_ray(ray, *work)
    responses: list[Response] = [{} for _ in batch.requests]
    with staged_file(output_file) as staged, answering as arriving:
        title = f"Answering {len(responses):,} request{'s' * (len(responses) != 1)}"
        with progress.stage(title, len(responses)) as advance:
            for response in arriving:
                responses[response["request_idx"]] = response
                advance(1)
        if batch.lines and is_jsonl(output_file):
            with staged.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(response) + "\n" for response in responses)
        else:
            write_json(staged, {"responses": responses})
    print_path(output_file)
    if failed := [response for response in responses if "error" in response]:
        raise ModelkilnError(
            f"{len(failed):,} of {len(responses):,} requests failed, and {output_file} has each "
            f"answer or error. Request {failed[0]['request_idx']}: {failed[0]['error']}"
        )


def _options(batch: Batch, flags: Flags) -> dict[str, Any]:
    options = flags.options
    for key, value in batch.options.items():
        if (name := OPTIONS[key]) not in flags.given:
            options[name] = value
        elif options[name] != value:
            progress.note(f"--{name.replace('_', '-')} overrides the file's {key}.")
    filters = (options["top_k"], options["top_p"] != 1, options["min_p"], flags.seed is not None)
    if options["temperature"] == 0 and any(filters):
        progress.note("The temperature is 0, so the likeliest token is always taken.")
    return options


def _check_output(path: Path) -> None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    data = b""
    with suppress(OSError, ValueError, RecursionError):
        data = path.read_bytes() if path.is_file() else b""
        earlier = json.loads(data)
        if isinstance(earlier, dict) and list(earlier) == ["responses"]:
            return
    starts = (b'{"request_idx": %d, "output_text": ' % index for index in count())
    if data and all(map(bytes.startswith, data.splitlines(), starts)):
        return
    raise OutputError(f"{path} exists, and is not a file of responses. Choose another name.")


@contextmanager
def _answering(
    folder: Path, requests: list[Request], demands: Demands, options: dict[str, Any], flags: Flags
) -> Iterator[Iterator[Response]]:
    with flags.load(folder) as engine:
        size = demands.prepare(engine)
        announce(engine)
        with traced(engine, flags.profile):
            yield respond(engine, enumerate(requests), options, size)
