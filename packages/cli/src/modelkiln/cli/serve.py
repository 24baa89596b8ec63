"""`modelkiln serve`."""

from dataclasses import replace
from typing import Annotated

import typer

from modelkiln.contract.command import Command
from modelkiln.engine.flags import with_flags
from modelkiln.engine.limits import check_limit
from modelkiln.engine.prompting import Flags
from modelkiln.engine.server.command import ServeFlags, launch
from modelkiln.engine.server.settings import Settings

# Each slot must fit a whole context in memory, so more of them would shorten a large model's.
_BATCH_SIZE = 8


@with_flags
def serve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, checkpoint, bundle or engine.")
    ],
    mode: Annotated[
        str | None, typer.Option(help="As in run. Default: q4, unless MODEL is quantized or built.")
    ] = None,
    max_batch_size: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=f"Answers that advance together. Default: {_BATCH_SIZE}, unless MODEL is built.",
        ),
    ] = None,
    *,
    flags: ServeFlags,
) -> None:
    """Serve a model through OpenAI's API, first building and caching an engine if need be.

    Example: modelkiln serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    from modelkiln.cli.engines import find_engine

    if max_batch_size is not None:
        check_limit("max_batch_size", max_batch_size)

    def complete(settings: Settings) -> Settings:
        adapter = next(map(str, settings.adapters.values()), None)
        wanted = Flags(**flags.load_flags, adapter=adapter)
        folder, found = find_engine(model, mode, wanted, max_batch_size, _BATCH_SIZE)
        return replace(
            settings,
            engine=folder.absolute(),
            speculation=found.speculation,
            max_image_tokens=found.max_image_tokens,
        )

    launch(model, flags, complete)


COMMANDS: dict[str, Command] = {"serve": serve}
