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
    max_length: Annotated[
        int | None,
        typer.Option(metavar="N", help="For parts: the most tokens in all. Default: 1024."),
    ] = None,
    image_size: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="H W", help="For parts: the image after resizing. Default: 280 280."),
    ] = None,
    image_position: Annotated[
        int | None,
        typer.Option(metavar="N", help="For parts: the tokens before the image. Default: 5."),
    ] = None,
    input_size: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="H W", help="For parts: the image before resizing. Default: any."),
    ] = None,
    trace: Annotated[
        bool,
        typer.Option("--trace", help="Export any architecture through torch (the torch extra)."),
    ] = False,
) -> None:
    """Turn a checkpoint into an ONNX bundle.

    Example: modelkiln export HuggingFaceTB/SmolLM2-135M-Instruct -o smol
    """
    bundle = export(
        model,
        output,
        revision=revision,
        dialect=dialect,
        layout=layout,
        max_length=max_length,
        image_size=image_size,
        image_position=image_position,
        input_size=input_size,
        trace=trace,
    )
    print(bundle.path)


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
