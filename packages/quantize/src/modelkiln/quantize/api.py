"""The library's entry point."""

import os
from collections.abc import Iterable
from pathlib import Path

from modelkiln.contract import Bundle
from modelkiln.quantize.settings import Settings


def quantize(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    mode: str = "q4",
    *,
    method: str = "rtn",
    head_bits: int = 8,
    threads: int | None = None,
    parts: Iterable[str] | None = None,
    op_block_list: Iterable[str] | None = None,
    fp16_cache: bool = False,
    inputs: str | os.PathLike[str] | None = None,
) -> Bundle:
    """Quantize a bundle, a folder of ONNX graphs or one .onnx file into the bundle `output`.

    `mode` is "q4", "q8w", "fp16" or "q4f16". `head_bits` is the width of the output head, and of an
    embedding tied to it. `parts` names the graphs to convert: by default model.onnx, or all
    where there is none. `op_block_list` names the operator types to leave alone. If `output` is
    `source`, or was made from it, its other graphs are kept.

    In the float16 modes, `fp16_cache` changes the type of the KV cache's inputs and outputs too,
    and `inputs` is an .npz file of real inputs on which to measure what would overflow.
    """
    samples = None if inputs is None else Path(inputs)
    settings = Settings.checked(
        mode, method, head_bits, threads, op_block_list, fp16_cache, samples
    )
    from modelkiln.quantize.pipeline import run

    return run(Path(source), Path(output), settings, parts).bundle
