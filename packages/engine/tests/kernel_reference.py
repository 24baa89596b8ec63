"""What the operations of csrc/runner_abi.h mean, in plain float64 NumPy.

Matrices are packed here from the description in csrc/plan/layout.h, not by the engine's packer.
"""

import math
from typing import NamedTuple

import numpy as np

PANEL = BLOCK = 32
FLOAT_STORAGES, ZERO_POINTS = ("fp32", "fp16", "bf16"), {"q8": 128, "q4": 8}
STORAGES = (*FLOAT_STORAGES, *ZERO_POINTS)

# Each storage with whether the inputs are rounded to int8.
ARITHMETICS = {
    **{storage: (storage, False) for storage in STORAGES},
    **{f"{storage}-int8": (storage, True) for storage in ZERO_POINTS},
}


def normal(rng, *shape):
    """Random values that fp32 holds exactly."""
    return rng.standard_normal(shape, np.float32).astype(np.float64)


def no_tiny_halves(x):
    """Subnormal halves have tests of their own, as an emulator may get them wrong."""
    return np.where(np.abs(x) < 2.0**-14, 2.0**-14, x)


def padded(array, multiple, axis=0):
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


class Matrix(NamedTuple):
    storage: str
    values: np.ndarray  # [rows, columns]: what the stored numbers stand for
    stored: np.ndarray  # floats or their bits, or codes up to a whole block
    scales: np.ndarray | None = None  # [rows, blocks]

    @classmethod
    def of_floats(cls, storage, values):
        stored = values.astype(np.float16 if storage == "fp16" else np.float32)
        if storage != "bf16":
            return cls(storage, stored.astype(np.float64), stored)
        bits = stored.view(np.uint32) & 0xFFFF0000
        return cls(storage, bits.view(np.float32).astype(np.float64), (bits >> 16).astype("u2"))

    @classmethod
    def of_codes(cls, storage, codes, scales):
        scales, columns = scales.astype(np.float16), codes.shape[1]
        steps = np.repeat(scales.astype(np.float64), BLOCK, axis=1)[:, :columns]
        values = (codes.astype(np.float64) - ZERO_POINTS[storage]) * steps
        return cls(storage, values, padded(codes.astype(np.uint8), BLOCK, axis=1), scales)

    @classmethod
    def random(cls, rng, storage, rows, columns):
        """Its products are about as large as its inputs. Scales have both signs."""
        if storage in FLOAT_STORAGES:
            return cls.of_floats(storage, no_tiny_halves(normal(rng, rows, columns) / columns**0.5))
        zero = ZERO_POINTS[storage]
        scales = no_tiny_halves(2 * normal(rng, rows, -(-columns // BLOCK)) / zero / columns**0.5)
        return cls.of_codes(storage, rng.integers(2 * zero, size=(rows, columns)), scales)

    def gating(self, up):
        """This matrix as the gate of `up`, in the order that a gated linear takes their rows."""
        arrays = zip(self[1:], up[1:], strict=True)
        return Matrix(self.storage, *(a if a is None else gate_order(a, b) for a, b in arrays))

    def panels(self):
        stored = padded(self.stored, PANEL)
        count = len(stored) // PANEL
        if self.scales is None:
            return stored.reshape(count, PANEL, -1).transpose(0, 2, 1).tobytes()
        # [panel][block][quad][row][4 inputs]
        quads = stored.reshape(count, PANEL, -1, BLOCK // 4, 4).transpose(0, 2, 3, 1, 4)
        if self.storage == "q4":
            quads = quads[:, :, 0::2] | quads[:, :, 1::2] << 4
        scales = padded(self.scales, PANEL).reshape(count, PANEL, -1).transpose(0, 2, 1).copy()
        codes = quads.reshape(*scales.shape[:2], -1)
        return np.concatenate([codes, scales.view(np.uint8)], axis=-1).tobytes()


def gate_order(gate, up):
    half = PANEL // 2
    gate, up = padded(gate, half), padded(up, half)
    return np.concatenate([x[at : at + half] for at in range(0, len(up), half) for x in (gate, up)])


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    "identity": lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / 2**0.5),
}


def scaled(x, scale=1, cap=0):
    return cap * np.tanh(scale * x) if cap else scale * x


def layer_norm(x, weights, shifts, epsilon):
    groups = x.reshape(len(x), -1, len(weights))
    sizes = np.sqrt(groups.var(axis=-1, keepdims=True) + epsilon)
    centred = groups - groups.mean(axis=-1, keepdims=True)
    return (centred / sizes * weights + shifts).reshape(x.shape)


def rms_norm(x, weights, epsilon):
    groups = x.reshape(len(x), -1, len(weights))
    sizes = np.sqrt(np.mean(groups**2, axis=-1, keepdims=True) + epsilon)
    return (groups / sizes * weights).reshape(x.shape)


def _in_int8_steps(x, group):
    groups = padded(x, group, axis=1).reshape(len(x), -1, group)
    steps = np.abs(groups).max(axis=-1, keepdims=True) / 127
    return groups / np.where(steps, steps, 1), steps


def round_to_int8(x, group=BLOCK):
    """Each `group` of a row, in 127ths of its largest value."""
    exact, steps = _in_int8_steps(x, group)
    return (np.rint(exact) * steps).reshape(len(x), -1)[:, : x.shape[1]]


def clear_of_ties(rng, rows, columns, group=BLOCK, prepare=lambda x: x):
    """Random rows that fp32 and float64 round to the same int8 codes, once `prepare`d.

    With these, a comparison needs no room for a code that went the other way.
    """
    x = normal(rng, rows, columns)
    while True:
        exact, _ = _in_int8_steps(prepare(x), group)
        doubtful = (np.abs(exact % 1 - 0.5) < 1e-4).any(axis=(1, 2))
        if not doubtful.any():
            return x
        x[doubtful] = normal(rng, doubtful.sum(), columns)


def rotary_tables(positions, pairs):
    angles = np.arange(positions)[:, None] * 100.0 ** (-np.arange(pairs) / pairs)
    return np.cos(angles), np.sin(angles)


def rotate(x, head_size, cosines, sines, interleaved=False):
    """`cosines` and `sines` are [rows, pairs]."""
    heads, pairs = x.reshape(len(x), -1, head_size).copy(), np.arange(cosines.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (heads[..., first] + 1j * heads[..., second]) * (cosines + 1j * sines)[:, None]
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def as_cached(x, cache, head_size):
    if cache == "fp16":
        return x.astype(np.float16).astype(np.float64)
    return round_to_int8(x, head_size) if cache == "int8" else x


def attend(queries, keys, values, head_size, scale, window=0, cap=0):
    """Causal attention. The queries are those of the last positions."""
    q, k, v = (x.reshape(len(x), -1, head_size).swapaxes(0, 1) for x in (queries, keys, values))
    k, v = (np.repeat(x, len(q) // len(x), axis=0) for x in (k, v))
    behind = np.arange(len(keys))[-len(queries) :, None] - np.arange(len(keys))
    seen = (behind >= 0) & (behind < (window or len(keys)))
    scores = np.where(seen, scaled(np.einsum("hqd,hkd->hqk", q, k), scale, cap), -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = np.einsum("hqk,hkd->qhd", weights / weights.sum(axis=-1, keepdims=True), v)
    return mixed.reshape(queries.shape)


def penalised(logits, seen, repetition_penalty=1, presence_penalty=0, frequency_penalty=0):
    """`seen` maps each token so far to the times that it was generated."""
    logits = logits.copy()
    for token, times in seen.items():
        logits[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
        logits[token] -= presence_penalty * (times > 0) + frequency_penalty * times
    return logits


def probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """By sorting. The logits must be distinct."""
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order] - logits[order[0]]) / temperature)
    likelier = (np.cumsum(weights) - weights) / weights.sum()
    weights[1:] *= (likelier[1:] < top_p) & (weights[1:] >= min_p)
    result = np.zeros(len(logits))
    result[order] = weights / weights.sum()
    return result
