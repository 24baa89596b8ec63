"""The `quantize` command."""

from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract.command import Command, make_app
from modelkiln.contract.progress import printable
from modelkiln.quantize.settings import METHODS, MODES, Settings


def quantize(
    source: Annotated[
        Path, typer.Argument(help="A bundle, another tool's ONNX folder, or an .onnx file.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The bundle to write. May be the source bundle.")
    ],
    mode: Annotated[str, typer.Option(help=f"One of: {', '.join(MODES)}.")] = "q4",
    method: Annotated[str, typer.Option(help=f"One of: {', '.join(METHODS)}.")] = "rtn",
    head_bits: Annotated[
        int, typer.Option(help="Bits for the output head and an embedding tied to it: 4 or 8.")
    ] = 8,
    threads: Annotated[int | None, typer.Option(help="Default: one for each usable core.")] = None,
) -> None:
    """Store a model's weights in blocks of 4 or 8 bits.

    Example: modelkiln quantize bundle/ -o bundle-q4/ --mode q4
    """
    settings = Settings.checked(mode, method, head_bits, threads)
    from modelkiln.quantize.pipeline import run

    print(printable(str(run(source, output, settings))))


COMMANDS: dict[str, Command] = {"quantize": quantize}


def main() -> None:
    make_app("Quantize an ONNX model.", COMMANDS)()
