"""`modelkiln run`."""

import sys
from typing import Annotated

import typer

from modelkiln.contract import InputError
from modelkiln.contract.command import Command
from modelkiln.engine.flags import with_flags
from modelkiln.engine.profiling import traced
from modelkiln.engine.prompting import Flags, announce, answer


@with_flags
def run(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, checkpoint, bundle or engine.")
    ],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="What to ask. Leave it out to chat.")
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(
            help="q4, q8w, fp16, fp32 and so on. Default: q4, unless MODEL is quantized or built."
        ),
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Answer a prompt or chat, first building and caching an engine if need be.

    Example: modelkiln run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
    """
    from modelkiln.cli.chat import chat
    from modelkiln.cli.engines import open_engine

    if prompt is None and flags.raw:
        raise InputError("--raw needs a PROMPT to continue. Give one, or chat without --raw.")
    if prompt is None and sys.stdin is None:
        raise InputError("There is no PROMPT, and no standard input to chat on. Give either.")
    question = None if prompt is None else flags.prompt(prompt)
    images = flags.images() if prompt is None else []
    with open_engine(model, mode, flags) as engine, traced(engine, flags.profile):
        announce(engine)
        if question is None:
            chat(engine, flags, images)
        else:
            answer(engine, question, flags)


COMMANDS: dict[str, Command] = {"run": run}
