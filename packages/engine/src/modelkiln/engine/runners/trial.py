"""A small plan that a GPU runner must answer as the CPU does.

Every operation reads the embedding, and not another's result. So a rounding that falls the other
way does not grow, and a wrong result names its kernel.
"""

import io
import mmap
from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from modelkiln.engine import _native
from modelkiln.engine.lowering.program import Matrix
from modelkiln.engine.packing import WeightFile
from modelkiln.engine.plan import KV_BYTES, PLAIN, Blocks, Op, Storage, View
from modelkiln.engine.runners import abi

Floats = npt.NDArray[np.float32]

# Of an operation's largest value. An int8 code that is off by one makes 0.008.
_TOLERANCE = 0.02
_WIDTH, _HEAD, _VOCABULARY = 256, 64, 96
_STEPS = (70, 3, 1)  # rows: a prompt over three pages, a small batch, and decode
_PAGES = array("i", [2, 0, 1])
# Each matrix's format, and whether its inputs are rounded to int8.
_LINEARS: tuple[tuple[Storage, Blocks, bool], ...] = (
    ("q4", PLAIN, True),
    ("q4", PLAIN, False),
    ("q8", PLAIN, True),
    ("q8", PLAIN, False),
    ("q4", Blocks(64, "fp32", True), True),
    ("fp16", PLAIN, False),
    ("bf16", PLAIN, False),
    ("fp32", PLAIN, False),
)
_GREEDY = abi.SAMPLER.pack(0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0)

_X, _OUT = View(0, 0, _WIDTH), View(1, 0, 2 * _HEAD)
_QUERIES = View(0, 0, 2 * _HEAD)
_KEYS, _VALUES = View(0, 2 * _HEAD, _HEAD), View(0, 3 * _HEAD, _HEAD)


def disagreement(runner: _native.Runner, cpu: _native.Runner) -> str | None:
    """The first wrong result, in words. Raises `_native.Failure` if the runner does."""
    file = io.BytesIO()
    ops = dict(_operations(WeightFile(file)))
    weights = mmap.mmap(-1, file.tell())  # aligned
    weights.write(file.getbuffer())
    for cache in KV_BYTES:
        steps = (_run(one, list(ops.values()), weights, cache) for one in (runner, cpu))
        for rows, (results, token), (expected, _) in zip(_STEPS, *steps, strict=True):
            for name, found, right in zip(ops, results, expected, strict=True):
                error = np.abs(found - right).max() / np.abs(right).max()
                if not error <= _TOLERANCE:
                    amount = f"is off by {error:.0%}" if np.isfinite(error) else "is not finite"
                    return f"{name} {amount} (rows: {rows}, cache: {cache})"
            if token != (best := results[-1][-1].argmax()):
                return f"argmax gives token {token}, and the largest logit is {best}'s"
    return None


def _run(
    runner: _native.Runner, ops: list[Op], weights: mmap.mmap, cache: str
) -> Iterator[tuple[list[Floats], int]]:
    """For each step, every operation's result and the last row's token."""
    records = b"".join(abi.pack_op(one) for op in ops for one in (op, Op("tap", a=op.out)))
    settings = (max(_STEPS), len(_PAGES), abi.TYPES[cache], 1)
    session = _native.Session(runner, records, [_X.width, _OUT.width], weights, _OUT, *settings)
    ends, start = np.cumsum([op.out.width for op in ops if op.out]), 0
    for count in _STEPS:
        rows = b"".join(_row(start + at, at == count - 1) for at in range(count))
        taps = np.full((count, ends[-1]), np.nan, np.float32)
        (token,) = session.step(rows, _PAGES, _GREEDY, hidden_out=taps.data)
        yield np.split(taps, ends[:-1], axis=1), token
        start += count


def _row(at: int, samples: bool) -> bytes:
    slot = _PAGES[at // abi.PAGE_SLOTS] * abi.PAGE_SLOTS + at % abi.PAGE_SLOTS
    brings = (7 * at % _VOCABULARY, abi.NONE, abi.NONE, abi.NONE)
    wants = (abi.WANT_HIDDEN, 0 if samples else abi.NONE)
    return abi.ROW.pack(*brings, slot, at, at, at, 0, at + 1, 0, 0, *wants)


def _operations(file: WeightFile) -> Iterator[tuple[str, Op]]:
    rng = np.random.default_rng(0)
    table = file.matrices([_matrix(rng, "q4", PLAIN, _VOCABULARY)])
    yield "the embedding", Op("embed", out=_X, weight=table)
    gains = file.floats(rng.uniform(0.5, 1.5, _OUT.width))
    yield "the norm", Op("norm", out=_OUT, a=_QUERIES, norm=gains, epsilon=1e-5)

    pairs = _HEAD // 2
    angles = rng.uniform(0, 6, (sum(_STEPS), pairs))
    heads = Op("rotary", out=_OUT, a=_QUERIES, head_size=_HEAD)
    cos, sin = file.floats(np.cos(angles)), file.floats(np.sin(angles))
    yield "rotary", replace(heads, weight=cos, bias=sin, axis_ends=(pairs, pairs))
    attention = replace(heads, kind="attention", b=_KEYS, c=_VALUES, scale=0.25)
    yield "attention", attention
    yield "attention in a window", replace(attention, window=20)

    linear = Op("linear", out=_OUT, a=_X)
    halves = file.matrices([_matrix(rng, "q4", PLAIN, _OUT.width) for _ in range(2)], gated=True)
    gains = file.floats(rng.uniform(0.05, 0.1, _WIDTH))
    gated = replace(linear, weight=halves, gated=True, activation="silu", int8_input=True)
    yield "the gated linear", replace(gated, norm=gains, epsilon=1e-5, b=_QUERIES)
    for storage, blocks, int8 in _LINEARS:
        weight = file.matrices([_matrix(rng, storage, blocks, _OUT.width)])
        name = f"the {weight.label} linear with {'int8' if int8 else 'float'} inputs"
        yield name, replace(linear, weight=weight, int8_input=int8)


def _matrix(rng: np.random.Generator, storage: Storage, blocks: Blocks, rows: int) -> Matrix:
    """Random weights of about 1."""
    arrays: list[npt.NDArray[np.generic]]
    if storage in ("q4", "q8"):
        bits, shape = int(storage[1]), (rows, _WIDTH // blocks.size)
        scales = rng.uniform(1, 3, shape) / 2 ** (bits - 1)
        arrays = [
            rng.integers(256, size=(*shape, blocks.size * bits // 8), dtype=np.uint8),
            scales.astype(np.float16 if blocks.scales == "fp16" else np.float32),
            *[rng.integers(2**bits, size=shape, dtype=np.uint8)] * blocks.zero_points,
        ]
    else:
        values = rng.standard_normal((rows, _WIDTH), np.float32)
        if storage == "bf16":
            arrays = [(values.view(np.uint32) >> 16).astype(np.uint16)]
        else:
            arrays = [values.astype(np.float16 if storage == "fp16" else np.float32)]
    return Matrix(object(), storage, rows, _WIDTH, lambda: tuple(arrays), storage, blocks)
