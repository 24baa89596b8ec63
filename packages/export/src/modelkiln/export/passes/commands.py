"""The commands of `modelkiln graph`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract import InputError, progress
from modelkiln.contract.command import Command
from modelkiln.contract.sizes import parse_size
from modelkiln.export.passes.api import check_gpu_buffers, fix_gpu_buffers, merge, slim
from modelkiln.export.passes.report import Report
from modelkiln.export.passes.sizes import CHUNK_SIZE, MAX_BINDING_SIZE, MAX_BUFFERS

DESCRIPTION = """Slim an ONNX graph, merge its data, or fit it to WebGPU.

Example: modelkiln graph slim model.onnx -o slim.onnx
"""

_OVER_THE_LIMITS = 1

_Source = Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The graph.")]
_Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="OUT", help="The graph to write. Default: in place."),
]
_Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def slim_command(
    source: _Source,
    output: _Output = None,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="F.npz", help="Inputs to compare on. Others are generated."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=SIZES",
            help="Generate an input in this shape (x=1,3,224,224), or an axis (batch_size=2).",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="A step of onnxslim to leave out.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="Relative to an output's largest value. Default: 1e-4; 1e-2 in fp16."),
    ] = None,
    no_compare: Annotated[
        bool, typer.Option("--no-compare", help="For a graph that onnxruntime cannot run.")
    ] = False,
    as_json: _Json = False,
) -> None:
    """Simplify a graph, and check that its outputs stay the same.

    Example: modelkiln graph slim model.onnx -o slim.onnx
    """
    from modelkiln.contract.onnx_feeds import parse_shape

    report = slim(
        source,
        output,
        inputs=inputs,
        shapes=dict(map(parse_shape, shape or ())),
        skip=skip or (),
        tolerance=tolerance,
        compare=not no_compare,
    )
    _print(report, as_json)


def merge_command(
    source: _Source,
    output: _Output = None,
    external: Annotated[
        bool, typer.Option("--external", help="Use data files even if the model fits in one file.")
    ] = False,
    chunk_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest file to write, such as 500MB.")
    ] = str(CHUNK_SIZE),
    as_json: _Json = False,
) -> None:
    """Gather a model's tensors into one file, or into chunks.

    Example: modelkiln graph merge model.onnx --chunk-size 1GB
    """
    size = parse_size(chunk_size, "--chunk-size")
    _print(merge(source, output, external=external, chunk_size=size), as_json)


def fix_gpu_buffers_command(
    source: _Source,
    output: _Output = None,
    max_buffers: Annotated[
        int, typer.Option(help="The most inputs and outputs of a variadic node.")
    ] = MAX_BUFFERS,
    max_binding_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest tensor.")
    ] = f"{MAX_BINDING_SIZE >> 20}MiB",
    check: Annotated[
        bool, typer.Option("--check", help="Only report; exit with 1 if anything is over.")
    ] = False,
    as_json: _Json = False,
) -> None:
    """Rewrite a graph to fit WebGPU's limits on buffers.

    Example: modelkiln graph fix-gpu-buffers model.onnx --check
    """
    size = parse_size(max_binding_size, "--max-binding-size")
    if not check:
        report = fix_gpu_buffers(source, output, max_buffers=max_buffers, max_binding_size=size)
        _print(report, as_json)
        return
    if output is not None:
        raise InputError("--check writes nothing, so it takes no --output. Leave one of them out.")
    over = check_gpu_buffers(source, max_buffers=max_buffers, max_binding_size=size)
    if as_json:
        print(json.dumps({"graph": str(source), "over": over}, indent=2))
    else:
        print(progress.printable("\n".join(over) or f"{source} fits."))
    if over:
        raise typer.Exit(_OVER_THE_LIMITS)


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(report), indent=2, default=str))
        return
    data = f" with {', '.join(file.name for file in report.data)}" if report.data else ""
    lines = [*(report.changes or ["Nothing to change."]), *report.notes]
    print(progress.printable("\n".join([*lines, f"{report.graph}{data}: {report.size:,} bytes"])))


COMMANDS: dict[str, Command] = {
    "slim": slim_command,
    "merge": merge_command,
    "fix-gpu-buffers": fix_gpu_buffers_command,
}
