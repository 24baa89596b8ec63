"""`modelkiln bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modelkiln.contract.progress import printable


def bench(
    engine: Annotated[Path, Argument(help="An engine's folder.")],
    prefill: Annotated[
        int | None, Option(min=1, help="Tokens to prefill. Default: 512, if they fit.")
    ] = None,
    decode: Annotated[
        int | None, Option(min=1, help="Tokens to decode. Default: 64, if they fit.")
    ] = None,
    context: Annotated[int, Option(min=1, help="Tokens in the cache before decoding.")] = 16,
    rounds: Annotated[int, Option(min=1, help="Timed rounds; the median is shown.")] = 5,
    threads: Annotated[int | None, Option(help="Default: one for each core.")] = None,
    runner: Annotated[str | None, Option(help="Default: the best that the engine fits.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Time an engine's operations against this machine's limits.

    Example: modelkiln bench smol-engine
    """
    from modelkiln.engine.bench import report
    from modelkiln.engine.engine import Engine

    with Engine.load(engine, threads, runner, speculation="none", prefix_cache=False) as loaded:
        found = report.run(loaded, prefill, context, decode, rounds)
    table = printable("\n".join(report.render(found)))
    print(json.dumps(asdict(found), indent=2) if as_json else table)
