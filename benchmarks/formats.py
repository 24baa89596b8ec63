"""Bytes of weights a second in decode, for each format against plain 4-bit blocks.

Each engine is the bundle's graph with every matrix, the head too, replaced by random codes in that
format. The time is that of whole steps, and the bytes are those of an ONNX file.
"""

import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from benchmarks import decoding
from modelkiln.engine import Engine
from modelkiln.engine.lowering.building import write_native
from modelkiln.engine.lowering.program import Matrix
from modelkiln.engine.parts import Parts
from modelkiln.engine.plan import PLAIN, Blocks, Storage
from modelkiln.engine.request import Request

Form = tuple[Storage, Blocks]

# The linears take a row's forms in turn, so with two, Q and K differ, as do gate and up.
FORMATS: dict[str, Sequence[Form]] = {
    "q4": [("q4", PLAIN)],
    "q4, zero points": [("q4", Blocks(32, "fp16", True))],
    "q4, fp32 scales": [("q4", Blocks(32, "fp32"))],
    "q4, blocks of 16": [("q4", Blocks(16))],
    "q4, blocks of 16, zero points": [("q4", Blocks(16, "fp16", True))],
    "q4, blocks of 64, zero points": [("q4", Blocks(64, "fp16", True))],
    "q4, blocks of 128": [("q4", Blocks(128))],
    "q4, blocks of 256": [("q4", Blocks(256))],
    "q8": [("q8", PLAIN)],
    "q8, blocks of 64, zero points": [("q8", Blocks(64, "fp16", True))],
    "q4 and q8 in turn": [("q4", PLAIN), ("q8", PLAIN)],
}
_BITS = {"q4": 4, "q8": 8}


def main() -> None:
    options = decoding.arguments("formats", __doc__).parse_args()
    engines, sizes = {}, {}
    with ExitStack() as stack:
        for name, forms in FORMATS.items():
            with tempfile.TemporaryDirectory() as folder:
                sizes[name] = _build(options.bundle, Path(folder, "engine"), forms)
                engine = Engine.load(Path(folder, "engine"), options.threads)
            engines[name] = decoding.plain(stack.enter_context(engine))
        rates = decoding.rates(engines, options)
    print(f"{engine.runner}, {options.threads} threads\n")
    print("| format | MB | tokens/s | GB/s | against q4 |\n| --- | --- | --- | --- | --- |")
    for name, rounds in rates.items():
        rate, size = statistics.median(rounds), sizes[name]
        share = decoding.ratio(rounds, rates["q4"]) * size / sizes["q4"]
        print(f"| {name} | {size / 1e6:.0f} | {rate:.0f} | {rate * size / 1e9:.1f} | {share:.2f} |")


def _build(bundle: Path, folder: Path, forms: Sequence[Form]) -> int:
    """Returns the bytes of the linears."""
    parts = Parts.choose(bundle, "q4", None)
    program, size = parts.program(), 0
    for turn, step in enumerate(step for step in program.steps if step.op.kind == "linear"):
        storage, blocks = forms[turn % len(forms)]
        matrix = _random(step.matrices[0], storage, blocks)
        step.matrices, groups = (matrix,), -(-matrix.columns // blocks.size)
        header = (32 if blocks.scales == "fp32" else 16) + blocks.zero_points * _BITS[storage]
        size += matrix.rows * (matrix.columns * _BITS[storage] + groups * header) // 8
    write_native(parts, program, Request(bundle, folder, activations="int8"))
    return size


def _random(like: Matrix, storage: Storage, blocks: Blocks) -> Matrix:
    def read() -> tuple[npt.NDArray[Any], ...]:
        shape, middle = (like.rows, -(-like.columns // blocks.size)), 1 << _BITS[storage] - 1
        words = (*shape, blocks.size * _BITS[storage] // 64)
        codes = np.random.default_rng().integers(2**64, size=words, dtype=np.uint64).view(np.uint8)
        scale = 1 / middle / like.columns**0.5
        arrays = (codes, np.full(shape, scale, "f4" if blocks.scales == "fp32" else "f2"))
        return (*arrays, np.full(shape, middle - 1, np.uint8)) if blocks.zero_points else arrays

    return replace(like, key=object(), storage=storage, blocks=blocks, read=read)


if __name__ == "__main__":
    main()
