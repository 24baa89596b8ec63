"""The library's entry point."""

import os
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
) -> Bundle:
    """Quantize a bundle, a folder of ONNX graphs or one .onnx file into the bundle `output`.

    `mode` is "q4" or "q8w". `head_bits` is the width of the output head, and of an embedding tied
    to it. If `output` is `source`, or was made from it, its other graphs are kept.
    """
    settings = Settings.checked(mode, method, head_bits, threads)
    from modelkiln.quantize.pipeline import run

    return run(Path(source), Path(output), settings).bundle
