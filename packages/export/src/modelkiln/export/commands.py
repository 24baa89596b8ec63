"""The commands of `modelkiln-export`."""

import sys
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
    dialect: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="onnxruntime (its fused operators) or standard (ai.onnx operators only).",
        ),
    ] = "onnxruntime",
    layout: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="hub (as transformers.js reads it) or parts (Qwen2-VL as graphs A to E).",
        ),
    ] = "hub",
) -> None:
    """Turn a checkpoint into an ONNX bundle.

    Example: modelkiln export HuggingFaceTB/SmolLM2-135M-Instruct -o smol
    """
    print(export(model, output, revision=revision, dialect=dialect, layout=layout).path)


COMMANDS: dict[str, Command] = {"export": export_command}


def main() -> None:
    """`graph` as the first word is the group of graph tools. A folder of that name is ./graph."""
    if sys.argv[1:2] == ["graph"]:
        from modelkiln.export.passes import commands

        tools = make_app(commands.DESCRIPTION, commands.COMMANDS)
        tools(sys.argv[2:], prog_name="modelkiln-export graph")
    else:
        app = make_app("Turn checkpoints into ONNX bundles.", COMMANDS)
        app.registered_commands[0].epilog = "`modelkiln-export graph --help` lists the graph tools."
        app()
