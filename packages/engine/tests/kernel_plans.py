"""Plans and steps written by hand, for the tests that call a runner directly.

Those tests take a `runner`. Here it is the one that MODELKILN_RUNNER names, or else each one that
this machine can run. tests/tiers runs the same tests on every tier, through a driver that has the
interface of `Loaded`.
"""

import mmap
import os
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytest

from modelkiln.engine import _native
from modelkiln.engine.plan import Op, Tensor, View
from modelkiln.engine.runners import abi, available
from modelkiln.engine.runners.choice import load_runner

PAGE = 32
CACHES = ("fp32", "fp16", "int8")

ROW = np.dtype(
    [(name, "i4") for name in ("token", "embedding", "hidden", "adapter", "slot")]
    + [("position", "i4", 3)]
    + [(name, "i4") for name in ("pages", "context", "ancestors", "ancestor_count")]
    + [("wants", "i4"), ("sampler", "i4")]
)
SAMPLER = np.dtype(
    [("seed", "u8"), ("counter", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4")]
    + [(f"{name}_penalty", "f4") for name in ("repetition", "presence", "frequency")]
    + [(name, "i4") for name in ("top_k", "seen", "seen_count", "reserved")]
)


class Loaded:
    """A runner in this process."""

    def __init__(self, name):
        self.name = name

    @cached_property
    def native(self):
        return load_runner(self.name)

    @property
    def exact(self):
        """Whether a row's results have the same bits whatever the shape of its batch."""
        return not self.native.has_device

    def session(self, ops, buffer_widths, weights, logits, max_rows, pages, cache_type, threads):
        aligned = mmap.mmap(-1, len(weights) + 1)
        aligned.write(weights)
        stored = memoryview(aligned)[: len(weights)]
        settings = (logits, max_rows, pages, cache_type, threads)
        return _native.Session(self.native, ops, buffer_widths, stored, *settings)


# With no runner there would be no tests. Asking for the best one then fails each, and says why.
_NAMES = [named] if (named := os.environ.get("MODELKILN_RUNNER")) else available() or ["auto"]
every_runner = pytest.mark.parametrize(
    "runner", [pytest.param(Loaded(name), id=name) for name in _NAMES]
)


class Plan:
    def __init__(self):
        self.ops, self.widths, self.weights = [], [], bytearray()

    def store(self, data, storage, rows, columns):
        offset = len(self.weights)
        self.weights += data + bytes(-len(data) % 64)
        return Tensor(offset, storage, rows, columns)

    def floats(self, values):
        table = np.atleast_2d(values).astype(np.float32)
        return self.store(table.tobytes(), "fp32", *table.shape)

    def matrix(self, matrix):
        return self.store(matrix.panels(), matrix.storage, *matrix.values.shape)

    def add(self, kind, width=None, **fields):
        """Append an operation. With a `width`, it writes to a new buffer, which is returned."""
        out = None
        if width is not None:
            out = View(len(self.widths), 0, width)
            self.widths.append(width)
        self.ops.append(Op(kind, out=out, **fields))
        return out

    def inputs(self, *widths):
        """Views that lie side by side in the hidden states that the rows bring."""
        return split(self.add("hidden_in", sum(widths)), *widths)

    def open(self, runner, logits=None, *, max_rows=260, pages=1, cache="fp32", threads=2):
        """By default the logits are the last operation's output."""
        logits = logits or self.ops[-1].out
        ops = b"".join(map(abi.pack_op, self.ops))
        settings = (logits, max_rows, pages, abi.TYPES[cache], threads)
        tapped = sum(op.a.width for op in self.ops if op.kind == "tap")
        native = runner.session(ops, self.widths, self.weights, *settings)
        return Session(native, logits.width, tapped)


def split(view, *widths):
    starts = np.cumsum([view.offset, *widths]).tolist()
    return [View(view.buffer, start, width) for start, width in zip(starts, widths, strict=False)]


class Outputs(NamedTuple):
    logits: np.ndarray
    hidden: np.ndarray
    tokens: list[int]


class Session(NamedTuple):
    native: _native.Session
    logits_width: int
    hidden_width: int

    def step(self, rows, indices=(0,), *, hidden_in=None, embeddings=None, samplers=None):
        def room(want, width):
            return np.full((np.count_nonzero(rows["wants"] & want), width), np.nan, np.float32)

        logits = room(abi.WANT_LOGITS, self.logits_width)
        hidden = room(abi.WANT_HIDDEN, self.hidden_width)
        tokens = self.native.step(
            np.ascontiguousarray(rows),
            np.array(indices, np.int32),
            samplers=samplers,
            logits=logits,
            embeddings=None if embeddings is None else np.array(embeddings, np.float32, order="C"),
            hidden_in=None if hidden_in is None else np.array(hidden_in, np.float32, order="C"),
            hidden_out=hidden,
        )
        return Outputs(logits, hidden, tokens)

    def apply(self, *inputs, **fields):
        """The logits of rows that bring `inputs`, for a plan without attention."""
        count = len(inputs[0])
        rows = make_rows(count, hidden=np.arange(count), **fields)
        return self.step(rows, hidden_in=np.hstack(inputs)).logits

    def copy_slots(self, pairs):
        self.native.copy_slots(np.array(pairs, np.int32))


def _records(dtype, count, fields):
    records = np.zeros(count, dtype)
    for name, value in fields.items():
        records[name] = value
    return records


def make_rows(count, **fields):
    """Rows that want logits. Unless told otherwise, each is position 0 of page 0."""
    unused = dict.fromkeys(("token", "embedding", "hidden", "adapter", "sampler"), abi.NONE)
    return _records(ROW, count, unused | {"context": 1, "wants": abi.WANT_LOGITS} | fields)


def make_samplers(count, **fields):
    neutral = {"temperature": 1, "top_p": 1, "repetition_penalty": 1}
    return _records(SAMPLER, count, neutral | fields)


def slots_of(pages, positions):
    positions = np.asarray(positions, int)
    return np.asarray(pages)[positions // PAGE] * PAGE + positions % PAGE


class Batch:
    """The rows and indices of one step, gathered from several sequences."""

    def __init__(self):
        self.rows, self.indices = make_rows(0), []

    def _index(self, values):
        self.indices += list(values)
        return len(self.indices) - len(values)

    def _add(self, positions, **fields):
        rows = make_rows(len(positions), position=np.c_[positions], **fields)
        self.rows = np.concatenate([self.rows, rows])
        return self

    def run(self, pages, positions, **fields):
        """Rows of one sequence, each of which attends to all positions up to its own."""
        positions = np.asarray(positions)
        table, slots = self._index(pages), slots_of(pages, positions)
        return self._add(positions, slot=slots, pages=table, context=positions + 1, **fields)

    def tree(self, pages, context, paths, **fields):
        """A row for each path of slots, from the end of the context down to the row's own."""
        depths = np.array([len(path) for path in paths])
        return self._add(
            context + depths - 1,
            slot=[path[-1] for path in paths],
            pages=self._index(pages),
            context=context,
            ancestors=[self._index(path) for path in paths],
            ancestor_count=depths,
            **fields,
        )

    def step(self, session, **inputs):
        return session.step(self.rows, self.indices, **inputs)


def assert_close(actual, expected, tolerance=5e-6):
    """No value is off by more than `tolerance` times the largest: a few dozen roundings of fp32."""
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)


def assert_same(runner, actual, expected, tolerance=5e-6):
    """For the same rows in batches of two shapes. A GPU's sums may then have another order."""
    if runner.exact:
        assert_same_bits(actual, expected)
    else:
        assert_close(actual, expected, tolerance)
