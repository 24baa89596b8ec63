"""The commands of `modelkiln-export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract.command import Command, make_app, print_path
from modelkiln.export.exporter import export

EagleLayers = Annotated[
    tuple[int, int, int] | None,
    typer.Option(
        metavar="A B C",
        help="For an EAGLE draft: the base's layers whose inputs it reads. Default: 2, L/2, L-3.",
    ),
]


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
    eagle_layers: EagleLayers = None,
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
        eagle_layers=eagle_layers,
        trace=trace,
    )
    print_path(bundle.path)


def train_draft_command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or checkpoint folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DRAFT", help="The folder to write or resume.")
    ],
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub. Default: main.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="How much text the model writes. Default: 300,000."),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Prompts to answer, one a line. Default: its own."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Train on this: plain text, or chats as .jsonl."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="Steps of 1,024 tokens. Default: six passes over the text."),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="M", help="A time limit for those steps.")
    ] = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="The commonest tokens, which it drafts. Default: 8,192."),
    ] = None,
    eagle_layers: EagleLayers = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the text and the training.")] = 0,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="Default: the cores that are allowed.")
    ] = None,
) -> None:
    """Train an EAGLE-3 draft for a model, on that model's own text (the torch extra).

    Example: modelkiln train-draft HuggingFaceTB/SmolLM2-135M-Instruct -o smol-head
    """
    from modelkiln.export.eagle.training import train_draft

    folder = train_draft(
        model,
        output,
        revision=revision,
        text=text,
        prompts=prompts,
        tokens=tokens,
        steps=steps,
        minutes=minutes,
        vocab_size=vocab_size,
        eagle_layers=eagle_layers,
        seed=seed,
        threads=threads,
    )
    print_path(folder)


COMMANDS: dict[str, Command] = {"export": export_command, "train-draft": train_draft_command}


def main() -> None:
    """`graph` and `train-draft` are commands as the first word. Such a folder is ./graph."""
    if sys.argv[1:2] == ["graph"]:
        from modelkiln.export.passes import commands

        tools = make_app(commands.DESCRIPTION, commands.COMMANDS)
        tools(sys.argv[2:], prog_name="modelkiln-export graph")
    elif sys.argv[1:2] == ["train-draft"]:
        trainer = make_app("Train an EAGLE-3 draft.", {"train-draft": train_draft_command})
        trainer(sys.argv[2:], prog_name="modelkiln-export train-draft")
    else:
        app = make_app("Turn checkpoints into ONNX bundles.", {"export": export_command})
        app.registered_commands[0].epilog = (
            "`modelkiln-export graph --help` lists the graph tools. "
            "`modelkiln-export train-draft --help` explains training a draft."
        )
        app()
