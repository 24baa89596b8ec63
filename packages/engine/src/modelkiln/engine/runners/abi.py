"""The records of csrc/runner_abi.h, as bytes."""

import struct
from typing import get_args

from modelkiln.engine.plan import BLOCK_SIZES, PLAIN, Activation, Blocks, Kind, Op, Tensor, View

VERSION = 4
RUNS_EVERYTHING = 3  # the oldest version that runs every engine: 4 only adds devices
PAGE_SLOTS = 32
MAX_HEAD_SIZE = 256
NONE = -1
WANT_LOGITS, WANT_HIDDEN = 1, 2
INVALID, NO_MEMORY, NOT_FINITE = 1, 2, 3

TYPES = {"fp32": 0, "fp16": 1, "bf16": 2, "q8": 3, "q4": 4, "int8": 5}
_SCALES, _ZERO_POINTS = {"fp16": 0, "fp32": 1 << 16}, 1 << 17
_KINDS = {kind: number for number, kind in enumerate(get_args(Kind))}
_ACTIVATIONS = {name: number for number, name in enumerate(get_args(Activation))}

OP = struct.Struct("=" + "q4i" * 4 + "3i" * 4 + "7i3f")

# token, embedding, hidden, adapter, slot, position (3), pages, context, ancestors, ancestor_count,
# wants, sampler
ROW = struct.Struct("=14i")

# seed, counter, temperature, top_p, min_p, repetition_penalty, presence_penalty,
# frequency_penalty, top_k, seen, seen_count
SAMPLER = struct.Struct("=2Q6f3i4x")

# down, up, starts, gains, type, rank, depth, scale
LORA = struct.Struct("=4q3if")
LORA_STRIP, LORA_RANKS = 16, 4


def pack_op(op: Op) -> bytes:
    stored = (op.weight, op.bias, op.norm, op.shift)
    tensors = [tensor or Tensor(0, "fp32", 0, 0) for tensor in stored]
    views = [view or View(NONE, 0, 0) for view in (op.out, op.a, op.b, op.c)]
    return OP.pack(
        *(field for t in tensors for field in _tensor_fields(t)),
        *(field for view in views for field in view),
        _KINDS[op.kind],
        op.gated | op.int8_input << 1 | op.interleaved << 2,
        _ACTIVATIONS[op.activation],
        op.head_size,
        op.window,
        *op.axis_ends,
        op.epsilon,
        op.scale,
        op.cap,
    )


def _tensor_fields(tensor: Tensor) -> tuple[int, ...]:
    offset, storage, rows, columns, blocks = tensor
    return offset, TYPES[storage], rows, columns, 0 if blocks == PLAIN else _block_bits(blocks)


def _block_bits(blocks: Blocks) -> int:
    if blocks.size not in BLOCK_SIZES:
        raise KeyError(blocks.size)
    return blocks.size | _SCALES[blocks.scales] | _ZERO_POINTS * blocks.zero_points
