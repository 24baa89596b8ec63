"""`modelkiln verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract import progress
from modelkiln.contract.command import Command

_DIVERGED = 1


def verify_command(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="BUNDLE|ENGINE", help="A bundle, an engine, or another tool's ONNX folder."
        ),
    ],
    source: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="A Hub id, a checkpoint, or a bundle or file with the fp32 graph. "
            "Default: what the manifest names.",
        ),
    ] = None,
    mode: Annotated[
        str | None, typer.Option(metavar="NAME", help="The one mode to verify. Default: all.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR", help="The largest relative error that passes. Default: the mode's."
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to run. Default: a paragraph.")
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An image to run; may be repeated. Default: a drawing."),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="F.npz", help="Arrays for the graph's inputs, by name.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="Default: one for each core.")
    ] = None,
    runner: Annotated[
        str | None, typer.Option(metavar="NAME", help="An engine's runner. Default: the best.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Compare a bundle or an engine with its source, and name the first layer that diverges.

    The exit status is 1 past the tolerance.

    Example: modelkiln verify smol --mode q4
    """
    from modelkiln.cli.verify.material import Request
    from modelkiln.cli.verify.verification import verify

    request = Request(prompt, tuple(image or ()), inputs)
    report = verify(
        model, source, mode, tolerance=tolerance, request=request, threads=threads, runner=runner
    )
    print(json.dumps(report.as_json(), indent=2) if as_json else progress.printable(str(report)))
    if not report.passed:
        raise typer.Exit(_DIVERGED)


COMMANDS: dict[str, Command] = {"verify": verify_command}
