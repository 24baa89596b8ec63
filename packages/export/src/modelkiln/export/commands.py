"""The commands of `modelkiln-export`."""

from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract.command import Command, make_app
from modelkiln.export.exporter import export


def export_command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or checkpoint folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")
    ],
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub. Default: main.")
    ] = None,
) -> None:
    """Turn a checkpoint into an ONNX bundle.

    Example: modelkiln export HuggingFaceTB/SmolLM2-135M-Instruct -o smol
    """
    print(export(model, output, revision=revision).path)


COMMANDS: dict[str, Command] = {"export": export_command}


def main() -> None:
    make_app("Turn checkpoints into ONNX bundles.", COMMANDS)()
