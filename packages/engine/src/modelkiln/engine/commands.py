"""The commands of `modelkiln-engine`."""

from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract.command import Command, make_app
from modelkiln.engine import build
from modelkiln.engine.bench.command import bench
from modelkiln.engine.prompting import Flags, announce, answer, with_flags


def build_command(
    onnx_dir: Annotated[Path, typer.Option(metavar="BUNDLE", help="The bundle to read.")],
    engine_dir: Annotated[Path, typer.Option(metavar="ENGINE", help="The folder to write.")],
    mode: Annotated[
        str | None, typer.Option(help="Which graph, if the bundle has several: fp32, q4 and so on.")
    ] = None,
    backend: Annotated[str, typer.Option(help="auto or native.")] = "auto",
    max_input_len: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The most tokens in a prompt. Default: 1024 and any one image, if they fit.",
        ),
    ] = None,
    max_kv_cache_capacity: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The most tokens in a prompt and its answer. "
            "Default: 4096 and any one image, or the model's limit if that is lower.",
        ),
    ] = None,
    max_batch_size: Annotated[
        int, typer.Option(metavar="N", help="The most sequences that advance together.")
    ] = 4,
    kv_dtype: Annotated[
        str | None,
        typer.Option(help="fp32, fp16 or int8. Default: fp16 if the weights are quantized."),
    ] = None,
    activations: Annotated[
        str,
        typer.Option(help="Inputs of quantized linears: int8, float, or auto for the graph's own."),
    ] = "auto",
    vision_mode: Annotated[
        str | None, typer.Option(help="Which of the bundle's vision encoders. Default: as --mode.")
    ] = None,
) -> None:
    """Turn a bundle into an engine.

    Example: modelkiln build --onnx-dir smol-q4 --engine-dir smol-engine
    """
    engine = build(
        onnx_dir,
        engine_dir,
        mode=mode,
        backend=backend,
        max_input_len=max_input_len,
        max_kv_cache_capacity=max_kv_cache_capacity,
        max_batch_size=max_batch_size,
        kv_dtype=kv_dtype,
        activations=activations,
        vision_mode=vision_mode,
    )
    print(engine)


@with_flags
def generate(
    engine: Annotated[Path, typer.Argument(metavar="ENGINE", help="The engine's folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask.")],
    flags: Flags,
) -> None:
    """Stream an engine's answer to one prompt.

    Example: modelkiln generate smol-engine "What is the capital of France?"
    """
    question = flags.prompt(prompt)
    with flags.load(engine) as loaded:
        announce(loaded)
        answer(loaded, question, flags)


COMMANDS: dict[str, Command] = {"build": build_command, "generate": generate, "bench": bench}


def main() -> None:
    make_app("Build engines from ONNX bundles, and run them.", COMMANDS)()
