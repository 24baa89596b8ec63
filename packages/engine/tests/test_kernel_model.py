"""A whole decoder: a row's logits have the same bits however its step is put together.

A GPU runner's are close instead. Its sums have another order for another shape of step.
"""

import itertools

import numpy as np
import pytest
from kernel_plans import (
    Batch,
    Plan,
    assert_close,
    assert_same,
    assert_same_bits,
    every_runner,
    slots_of,
    split,
)
from kernel_reference import Matrix, attend, normal, rms_norm, rotary_tables, rotate, sigmoid

pytestmark = every_runner
every_mode = pytest.mark.parametrize(
    "mode",
    [("fp32", False, "fp32"), ("q4", True, "fp16"), ("q8", True, "int8"), ("bf16", False, "fp16")],
    ids=lambda mode: f"{mode[0]}-{mode[2]}",
)

VOCABULARY, HIDDEN, INNER, HEAD, EPSILON = 40, 24, 32, 6, 1e-3
QKV, WINDOWS = (24, 12, 12), (0, 20)  # a window for each layer
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=264)
PAGES = [4, 9, 0, 7, 2, 8, 1, 5, 3]
TABLES = rotary_tables(len(TOKENS), HEAD // 2)


class Decoder:
    def __init__(self, storage, int8, cache):
        rng = np.random.default_rng(1)
        self.int8, self.cache, self.norm = int8, cache, 1 + normal(rng, HIDDEN) / 4
        self.table = Matrix.random(rng, storage, VOCABULARY, HIDDEN)
        shapes = [(sum(QKV), HIDDEN), (HIDDEN, QKV[0]), *[(INNER, HIDDEN)] * 2, (HIDDEN, INNER)]
        self.layers = [[Matrix.random(rng, storage, *shape) for shape in shapes] for _ in WINDOWS]

    def open(self, runner, threads=2):
        plan = Plan()
        norm = {"norm": plan.floats(self.norm), "epsilon": EPSILON}
        tables = {"weight": plan.floats(TABLES[0]), "bias": plan.floats(TABLES[1])}

        def linear(matrix, a, width=None, **fields):
            fields |= {"weight": plan.matrix(matrix), "int8_input": self.int8}
            return plan.add("linear", width or len(matrix.values), a=a, **fields)

        def rotary(a):
            return plan.add("rotary", a.width, a=a, head_size=HEAD, axis_ends=(3, 3), **tables)

        x = plan.add("embed", HIDDEN, weight=plan.matrix(self.table))
        for (qkv, out, gate, up, down), window in zip(self.layers, WINDOWS, strict=True):
            q, k, v = split(linear(qkv, x, **norm), *QKV)
            settings = {"head_size": HEAD, "window": window, "scale": 1}
            mixed = plan.add("attention", q.width, a=rotary(q), b=rotary(k), c=v, **settings)
            if window == WINDOWS[-1]:
                plan.add("select")
            x = linear(out, mixed, b=x)
            inner = linear(gate.gating(up), x, INNER, gated=True, activation="silu", **norm)
            x = linear(down, inner, b=x)
        linear(self.table, x, **norm)
        return plan.open(runner, max_rows=300, pages=16, cache=self.cache, threads=threads)

    def expected(self, tokens):
        """For float inputs and an fp32 cache."""
        x, angles = self.table.values[tokens], [table[: len(tokens)] for table in TABLES]
        for layer, window in zip(self.layers, WINDOWS, strict=True):
            qkv, out, gate, up, down = (matrix.values.T for matrix in layer)
            q, k, v = np.split(rms_norm(x, self.norm, EPSILON) @ qkv, np.cumsum(QKV[:2]), axis=1)
            x = (
                x
                + attend(rotate(q, HEAD, *angles), rotate(k, HEAD, *angles), v, HEAD, 1, window)
                @ out
            )
            y = rms_norm(x, self.norm, EPSILON)
            x = x + (y @ gate * sigmoid(y @ gate) * (y @ up)) @ down
        return rms_norm(x, self.norm, EPSILON) @ self.table.values.T


def tolerance(mode):
    """On a GPU. A last bit may tip a rounding to fp16 or int8 by one step of that type."""
    _, int8_input, cache = mode
    return 1 / 127 if int8_input or cache == "int8" else 2**-11 if cache == "fp16" else 2e-5


def run(session, tokens, start=0, pages=PAGES, **fields):
    batch = Batch().run(pages, range(start, len(tokens)), token=tokens[start:], **fields)
    return batch.step(session).logits


@pytest.mark.parametrize("storage", ["fp32", "q4"])
def test_a_decoder_matches_numpy(runner, storage):
    decoder = Decoder(storage, False, "fp32")

    assert_close(run(decoder.open(runner), TOKENS[:70]), decoder.expected(TOKENS[:70]), 2e-5)


@every_mode
def test_chunks_and_threads_change_no_bit(runner, mode):
    decoder = Decoder(*mode)
    whole = run(decoder.open(runner, threads=1), TOKENS)

    for threads, edges in (
        (2, [0, 1, 2, 5, 9, 17, 33, 50, 255, 256, 257, 258, 264]),
        (3, [0, 131, 260, 261, 264]),
        (8, [0, 262, 263, 264]),
    ):
        session = decoder.open(runner, threads)
        chunks = [run(session, TOKENS[:end], start) for start, end in itertools.pairwise(edges)]
        assert_same(runner, np.vstack(chunks), whole, tolerance(mode))


@every_mode
def test_other_rows_in_the_step_change_no_bit(runner, mode):
    session = Decoder(*mode).open(runner)
    first, second, third = TOKENS[:37], TOKENS[40:43], TOKENS[50:80]
    alone = [run(session, tokens) for tokens in (first, second, third)]
    run(session, first[:36], pages=[10, 12], wants=0)

    batch = Batch().run([11], range(3), token=second).run([10, 12], [36], token=first[36])
    batch.run([13], range(30), token=third, wants=np.arange(30) == 29)

    expected = np.vstack([alone[1], alone[0][36], alone[2][29]])
    assert_same(runner, batch.step(session).logits, expected, tolerance(mode))


@every_mode
def test_a_tree_and_its_accepted_path_equal_plain_decoding(runner, mode):
    session = Decoder(*mode).open(runner)
    prompt, drafts, slots = TOKENS[:30], TOKENS[100:106], np.arange(6) * 7 + 14 * 32
    paths = [[0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4], [0, 2, 3, 5]]
    run(session, prompt, wants=0)

    tree = Batch().tree(PAGES, 30, [slots[path] for path in paths], token=drafts).step(session)
    session.copy_slots(np.c_[slots[paths[5]], slots_of(PAGES, range(30, 34))])
    continued = np.r_[prompt, drafts[paths[5]], 1]
    after = run(session, continued, 34)

    for path in paths[4:]:
        plain = run(session, np.r_[prompt, drafts[path], 1], pages=[10, 11])
        assert_same(runner, tree.logits[path], plain[30:-1], tolerance(mode))
    assert_same(runner, after, plain[-1:], tolerance(mode))


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_many_short_steps_on_many_threads(runner, threads):
    """Jobs follow one another faster than threads wake, so they join late and steal."""
    decoder = Decoder("q4", True, "fp16")
    expected, session = run(decoder.open(runner, 1), TOKENS[:3]), decoder.open(runner, threads)

    for _ in range(100 if runner.exact else 3):  # a GPU runner has no threads
        assert_same_bits(run(session, TOKENS[:3]), expected)
