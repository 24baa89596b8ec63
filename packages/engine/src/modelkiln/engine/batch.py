"""Answering a file of requests."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, LimitError, ModelkilnError, OutputError
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import write_json
from modelkiln.engine.batch_file import OPTIONS, Batch, read_batch
from modelkiln.engine.engine import Engine
from modelkiln.engine.profiling import traced
from modelkiln.engine.prompting import Flags, announce
from modelkiln.engine.results import Completion, Piece
from modelkiln.engine.streaming import Stream
from modelkiln.engine.text.tokenizer import TEXT_ONLY


def run_batch(folder: Path, input_file: Path, output_file: Path, flags: Flags) -> None:
    """A request that fails gets an `error` in its response. That is raised once all are written."""
    if flags.image:
        raise InputError("--image is for a PROMPT. In a file, put each image in its message.")
    if flags.as_json:
        raise InputError("--json is for a PROMPT. The output file is JSON already.")
    batch = read_batch(input_file, flags.raw)
    options = _options(batch, flags)
    _check_output(output_file)
    responses: list[dict[str, object]] = [{} for _ in batch.requests]
    with staged_file(output_file) as staged, flags.load(folder) as engine:
        size = _prepare(engine, batch, input_file)
        announce(engine)
        title = f"Answering {len(responses):,} request{'s' * (len(responses) != 1)}"
        with traced(engine, flags.profile), progress.stage(title, len(responses)) as advance:
            for index, result in _answers(engine, batch, options, size):
                responses[index] = _response(index, result)
                advance(1)
        write_json(staged, {"responses": responses})
    print(output_file)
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
    with suppress(OSError, ValueError, RecursionError):
        earlier = json.loads(path.read_bytes()) if path.is_file() else None
        if isinstance(earlier, dict) and list(earlier) == ["responses"]:
            return
    raise OutputError(f"{path} exists, and is not a file of responses. Choose another name.")


def _prepare(engine: Engine, batch: Batch, path: Path) -> int:
    """Returns how many requests go together."""
    most = engine._plan.limits.max_batch_size
    if batch.size is not None and batch.size > most:
        raise LimitError(
            f"{path}: batch_size is {batch.size:,}, and this engine takes at most {most:,}. "
            "Lower it, or build the engine with a larger --max-batch-size."
        )
    for index, request in enumerate(batch.requests):
        if request.has_images and not engine.takes_images:
            raise InputError(f"{path}, request {index}: {TEXT_ONLY}")
    for name in dict.fromkeys(request.adapter for request in batch.requests):
        if name is not None:
            engine.load_adapter(name, batch.adapters[name])
    return batch.size or most


def _answers(
    engine: Engine, batch: Batch, options: dict[str, Any], size: int
) -> Iterator[tuple[int, Completion | ModelkilnError]]:
    """As they end. The streams are read in turn, as only its reader sees a stop string."""
    waiting = deque(enumerate(batch.requests))
    running: deque[tuple[int, Stream, list[Piece]]] = deque()
    while waiting or running:
        try:
            if waiting and len(running) < size:
                index, request = waiting.popleft()
                own: dict[str, Any] = options | {"adapter": request.adapter or options["adapter"]}
                running.append((index, engine.stream(request.prompt, **own), []))
                continue
            index, stream, pieces = running.popleft()
            pieces.append(next(stream))
            while stream.ready:
                pieces.append(next(stream))
        except ModelkilnError as error:
            yield index, error
            continue
        if pieces[-1].finish_reason is None:
            running.append((index, stream, pieces))
        else:
            yield index, stream.completion(pieces)


def _response(index: int, result: Completion | ModelkilnError) -> dict[str, object]:
    if isinstance(result, ModelkilnError):
        return {"request_idx": index, "output_text": "", "error": str(result)}
    found = result.as_json()
    return {"request_idx": index, "output_text": found.pop("text")} | found
