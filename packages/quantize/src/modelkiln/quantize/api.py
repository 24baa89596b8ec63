"""The library's entry point."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from modelkiln.contract import Bundle
from modelkiln.quantize.settings import Settings

_Path = str | os.PathLike[str]


def quantize(
    source: _Path,
    output: _Path,
    mode: str | Iterable[str] = "q4",
    *,
    method: str = "rtn",
    head_bits: int | None = None,
    threads: int | None = None,
    parts: Iterable[str] | None = None,
    op_block_list: Iterable[str] | None = None,
    overrides: Mapping[str, str] | Iterable[str] | None = None,
    flat: bool = False,
    block_size: int | None = None,
    is_symmetric: bool | None = None,
    accuracy_level: int | None = None,
    quant_type: int | str | None = None,
    per_channel: bool | None = None,
    reduce_range: bool | None = None,
    fp16_cache: bool = False,
    inputs: _Path | None = None,
    calibration: _Path | None = None,
    target_size: int | str | None = None,
    evaluate: bool | _Path = False,
    max_kl: float | None = None,
    min_sqnr: float | None = None,
    so_library: _Path | None = None,
) -> Bundle:
    """Quantize a bundle, a folder of ONNX graphs or one .onnx file.

    `mode` is one or several of "q4", "q8w", "fp16", "q4f16", "bnb4", "q8", "int8", "uint8" and
    "qdq". All are written or none. Each takes the options that bear on it, and an option that
    bears on none is refused.

    `output` is a bundle. If it is `source`, or was made from it, its other graphs are kept. A name
    that ends in .onnx is written as that file, and with `flat` the graphs are loose files in the
    folder `output`. The result's `parts` has their paths in every case.

    `parts` names the graphs to convert: by default model.onnx, or all where there is none; "*" is
    all. `op_block_list` names operator types to leave alone. `overrides` gives the weights that a
    pattern names another mode, as in {"lm_head": "q8w"}. `head_bits` is the width of the output
    head, and of an embedding tied to it: by default 8, or what `target_size` chooses. `evaluate`
    is the command's --eval: True, or the data. The other arguments are the command's flags of the
    same names.
    """
    modes = Settings.of_modes(
        mode,
        threads,
        method=method,
        head_bits=head_bits,
        op_block_list=op_block_list,
        overrides=overrides,
        block_size=block_size,
        is_symmetric=is_symmetric,
        accuracy_level=accuracy_level,
        quant_type=quant_type,
        per_channel=per_channel,
        reduce_range=reduce_range,
        fp16_cache=fp16_cache,
        inputs=inputs,
        calibration=calibration,
        target_size=target_size,
        evaluate=evaluate,
        max_kl=max_kl,
        min_sqnr=min_sqnr,
        so_library=so_library,
    )
    from modelkiln.quantize.pipeline import run_modes

    return run_modes(Path(source), Path(output), modes, parts, flat)[0].bundle
