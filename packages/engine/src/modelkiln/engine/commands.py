"""The commands of `modelkiln-engine`, and `llm_build`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from modelkiln.contract.command import Command, make_app, print_path
from modelkiln.contract.errors import InputError
from modelkiln.engine import build
from modelkiln.engine.bench.command import bench
from modelkiln.engine.flags import with_flags
from modelkiln.engine.graphs.command import exec_command
from modelkiln.engine.inspection import inspect_command
from modelkiln.engine.limits import DEFAULT_BATCH_SIZE, DEFAULT_TREE_SIZE
from modelkiln.engine.parts import has_config
from modelkiln.engine.profiling import traced
from modelkiln.engine.prompting import Flags, announce, answer
from modelkiln.engine.server.command import serve


def _flag(names: str, metavar: str | None, text: str) -> Any:
    return typer.Option(*names.split(), metavar=metavar, help=text)


def build_command(
    onnx_dir: Annotated[Path, _flag("--onnx-dir --onnxDir", "BUNDLE", "The bundle to read.")],
    engine_dir: Annotated[
        Path, _flag("--engine-dir --engineDir", "ENGINE", "The folder to write.")
    ],
    mode: Annotated[
        str | None, typer.Option(help="Which graph, if the bundle has several: fp32, q4 and so on.")
    ] = None,
    backend: Annotated[
        str, typer.Option(help="native, onnxruntime, or auto for native if the graph lowers.")
    ] = "auto",
    max_input_len: Annotated[
        int | None,
        _flag(
            "--max-input-len --maxInputLen",
            "N",
            "The most tokens in a prompt. Default: 1024 and any one image, if they fit.",
        ),
    ] = None,
    max_kv_cache_capacity: Annotated[
        int | None,
        _flag(
            "--max-kv-cache-capacity --maxKVCacheCapacity",
            "N",
            "The most tokens in a prompt and its answer. "
            "Default: 4096 and any one image, or the model's limit if that is lower.",
        ),
    ] = None,
    max_batch_size: Annotated[
        int,
        _flag("--max-batch-size --maxBatchSize", "N", "The most sequences that advance together."),
    ] = DEFAULT_BATCH_SIZE,
    max_lora_rank: Annotated[
        int,
        _flag("--max-lora-rank --maxLoraRank", "R", "The highest rank of an adapter. 0 is none."),
    ] = 0,
    eagle_base: Annotated[
        bool,
        _flag("--eagle-base --eagleBase", None, "Build a model that an EAGLE draft can serve."),
    ] = False,
    eagle_draft: Annotated[
        bool,
        _flag("--eagle-draft --eagleDraft", None, "Build an EAGLE draft into its base's folder."),
    ] = False,
    max_verify_tree_size: Annotated[
        int,
        _flag(
            "--max-verify-tree-size --maxVerifyTreeSize", "N", "The most tokens verified at once."
        ),
    ] = DEFAULT_TREE_SIZE,
    max_draft_tree_size: Annotated[
        int,
        _flag(
            "--max-draft-tree-size --maxDraftTreeSize", "N", "The most tokens in a draft's pass."
        ),
    ] = DEFAULT_TREE_SIZE,
    profiling_detailed: Annotated[
        bool,
        _flag(
            "--profiling-detailed --profilingDetailed",
            None,
            "Keep the ONNX nodes' names, for inspect and --profile.",
        ),
    ] = False,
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
    provider: Annotated[
        str | None,
        _flag(
            "--provider", "NAME", "onnxruntime's provider: cpu, cuda, tensorrt, openvino and so on."
        ),
    ] = None,
    so_library: Annotated[
        Path | None,
        _flag("--so-library --so_library", "PATH", "A tvm-ffi library of operators."),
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
        max_lora_rank=max_lora_rank,
        eagle_base=eagle_base,
        eagle_draft=eagle_draft,
        max_verify_tree_size=max_verify_tree_size,
        max_draft_tree_size=max_draft_tree_size,
        profiling_detailed=profiling_detailed,
        kv_dtype=kv_dtype,
        activations=activations,
        vision_mode=vision_mode,
        provider=provider,
        so_library=so_library,
    )
    print_path(engine)


@with_flags
def generate(
    engine: Annotated[Path, typer.Argument(metavar="ENGINE", help="The engine's folder.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="What to ask.")] = None,
    input_file: Annotated[
        Path | None,
        _flag("--input-file --inputFile", "F", "A .json or .jsonl file of requests, for PROMPT."),
    ] = None,
    output_file: Annotated[
        Path | None, _flag("--output-file --outputFile", "G", "Where their responses go.")
    ] = None,
    ray: Annotated[
        str | None, _flag("--ray", "ADDRESS", "Answer the file on this Ray cluster: HOST:PORT.")
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Stream an engine's answer to one prompt, or answer a file of requests.

    Example: modelkiln generate smol-engine "What is the capital of France?"
    """
    if (prompt is None) == (input_file is None):
        raise InputError("Give either a PROMPT or --input-file.")
    if (input_file is None) != (output_file is None):
        raise InputError("--input-file and --output-file go together. Give both.")
    if ray is not None and input_file is None:
        raise InputError("--ray is for a file of requests. Give --input-file, or leave it out.")
    if input_file is not None and output_file is not None:
        from modelkiln.engine.batch import run_batch

        run_batch(engine, input_file, output_file, flags, ray)
        return
    assert prompt is not None
    question = flags.prompt(prompt)
    with flags.load(engine) as loaded, traced(loaded, flags.profile):
        announce(loaded)
        answer(loaded, question, flags)


COMMANDS: dict[str, Command] = {
    "build": build_command,
    "generate": generate,
    "serve": serve,
    "exec": exec_command,
    "inspect": inspect_command,
    "bench": bench,
}


def main() -> None:
    description = """Build engines from ONNX bundles, and run them.

    Example: modelkiln-engine generate smol-engine "What is the capital of France?"
    """
    make_app(description, COMMANDS)()


def llm_build() -> None:
    @functools.wraps(build_command)
    def strict(onnx_dir: Path, **settings: Any) -> None:
        if onnx_dir.is_dir() and not has_config(onnx_dir):
            raise InputError(f"{onnx_dir} has no config.json. Copy the model's into it.")
        build_command(onnx_dir, **settings)

    strict.__doc__ = """`modelkiln build` under its TensorRT-Edge-LLM name.

    Example: llm_build --onnxDir smol-q4 --engineDir smol-engine --maxInputLen 2048
    """
    make_app(strict.__doc__, {"build": strict})()
