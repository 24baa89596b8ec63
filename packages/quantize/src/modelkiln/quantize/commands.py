"""The `quantize` command."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract import InputError
from modelkiln.contract.command import Command, make_app
from modelkiln.contract.progress import printable
from modelkiln.quantize.settings import METHODS, MODES, Settings

_TYPE = re.compile(r"[A-Z][A-Za-z0-9]*")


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
    part: Annotated[
        list[str] | None,
        typer.Option(
            help="A graph to convert, such as vision_encoder. Repeatable. "
            "Default: model.onnx, or else all."
        ),
    ] = None,
    op_block_list: Annotated[
        list[str] | None,
        typer.Option(
            "--op-block-list",
            "--op_block_list",
            metavar="TYPE...",
            help="Operator types to leave alone, such as: Conv Resize.",
        ),
    ] = None,
    fp16_cache: Annotated[
        bool, typer.Option("--fp16-cache", help="fp16, q4f16: the KV cache becomes float16 too.")
    ] = False,
    inputs: Annotated[
        Path | None,
        typer.Option(help="fp16, q4f16: an .npz of real inputs, to measure what would overflow."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
    # An option takes one word, so the rest of `--op_block_list A B C` arrives here.
    operators: Annotated[
        list[str] | None, typer.Argument(help="More of --op-block-list.", metavar="[TYPE]...")
    ] = None,
) -> None:
    """Store a model's weights in blocks of 4 or 8 bits, or in float16.

    Example: modelkiln quantize bundle/ -o bundle-q4/ --mode q4
    """
    words = [str(source), *(operators or ())]
    if operators and not op_block_list:
        raise InputError(f"quantize takes one source, but was given {', '.join(words)}.")
    # The source may also follow the list. Operator types are not paths.
    named = max(words, key=lambda word: (Path(word).exists(), not _TYPE.fullmatch(word)))
    words.remove(named)
    blocked = [*(op_block_list or ()), *words]
    settings = Settings.checked(mode, method, head_bits, threads, blocked, fp16_cache, inputs)
    from modelkiln.quantize.pipeline import run

    report = run(Path(named), output, settings, part or None)
    print(json.dumps(report.as_json(), indent=2) if as_json else printable(str(report)))


COMMANDS: dict[str, Command] = {"quantize": quantize}


def main() -> None:
    make_app("Quantize an ONNX model.", COMMANDS)()
