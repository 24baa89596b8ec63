"""`modelkiln exec`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from modelkiln.contract.errors import InputError
from modelkiln.contract.operator_library import SoLibrary


def exec_command(
    model: Annotated[
        Path | None, Argument(metavar="MODEL", help="An engine, a bundle or an .onnx file.")
    ] = None,
    model_path: Annotated[
        Path | None,
        Option("--model-path", "--model_path", metavar="MODEL", help="The same, as a flag."),
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="F.npz", help="Inputs by name. Those left out are ones.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SIZES",
            help="The shape of an input of ones (x=1,3,224,224), or an axis (batch_size=2).",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="F.npz", help="Save the outputs.")
    ] = None,
    so_library: SoLibrary = None,
    mode: Annotated[
        str | None, Option(help="Which graph, if the bundle has several: fp32, q4 and so on.")
    ] = None,
    provider: Annotated[
        str | None,
        Option(
            help="onnxruntime's execution provider, such as cuda. Default: the engine's, or cpu."
        ),
    ] = None,
    runner: Annotated[
        str | None, Option(help="For a native engine. Default: the best that it fits.")
    ] = None,
    threads: Annotated[int | None, Option(help="Default: one for each core.")] = None,
    runs: Annotated[int, Option(min=1, help="Run this often, and time the later runs too.")] = 1,
    nodes: Annotated[bool, Option("--nodes", help="List where each node ran.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Run any graph or engine once, and print its outputs and timings.

    Example: modelkiln exec resnet/onnx/model.onnx --inputs photo.npz
    """
    from modelkiln.contract.onnx_feeds import parse_shape, read_inputs
    from modelkiln.engine.graphs import report, running

    if (path := model or model_path) is None or (model and model_path):
        raise InputError("Name one engine, bundle or .onnx file, as MODEL or with --model-path.")
    if output is not None:
        report.check_replaceable(output)
    job = running.Job(
        path,
        {} if inputs is None else read_inputs(inputs),
        dict(map(parse_shape, shape or ())),
        so_library=so_library,
        mode=mode,
        provider=provider,
        runner=runner,
        threads=threads,
        runs=runs,
    )
    result = running.execute(job)
    if output is not None:
        report.save_outputs(output, result.outputs)
    found = report.describe(result)
    print(json.dumps(found, indent=2) if as_json else report.render(found, nodes))
