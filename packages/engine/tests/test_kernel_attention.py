"""Attention over the paged cache, against a softmax over keys and values as they are stored."""

import itertools

import numpy as np
import pytest
from kernel_plans import (
    CACHES,
    PAGE,
    Batch,
    Plan,
    assert_close,
    assert_same,
    assert_same_bits,
    every_runner,
    slots_of,
)
from kernel_reference import as_cached, attend, clear_of_ties, no_tiny_halves, normal

from modelkiln.engine import _native
from modelkiln.engine.runners.abi import NOT_FINITE

pytestmark = every_runner
every_cache = pytest.mark.parametrize("cache", CACHES)

ROWS = 800


class Layer:
    """One attention operation. A `line` is a position's query, key and value, side by side."""

    def __init__(
        self,
        runner,
        cache,
        heads=4,
        kv_heads=2,
        size=8,
        window=0,
        threads=2,
        scale=None,
        cap=0,
        pages=40,
    ):
        self.cache, self.size, self.window = cache, size, window
        self.scale, self.cap = scale or 2 / size**0.5, cap
        self.widths = (heads * size, kv_heads * size, kv_heads * size)
        self.rng = np.random.default_rng([heads, kv_heads, size, window])
        self.free = self.rng.permutation(pages).tolist()
        plan = Plan()
        a, b, c = plan.inputs(*self.widths)
        plan.add(
            "attention",
            a.width,
            a=a,
            b=b,
            c=c,
            head_size=size,
            window=window,
            scale=self.scale,
            cap=cap,
        )
        self.session = plan.open(runner, max_rows=ROWS, pages=pages, cache=cache, threads=threads)

    def lines(self, count):
        stored = no_tiny_halves(clear_of_ties(self.rng, count, sum(self.widths[1:]), self.size))
        return np.hstack([normal(self.rng, count, self.widths[0]), stored])

    def pages(self, positions):
        return [self.free.pop() for _ in range(0, positions, PAGE)]

    def step(self, batch, lines):
        batch.rows["hidden"] = np.arange(len(lines))
        return batch.step(self.session, hidden_in=lines).logits

    def run(self, pages, lines, start=0):
        """The results for the positions from `start` on, in one step."""
        return self.step(Batch().run(pages, range(start, len(lines))), lines[start:])

    def store(self, pages, lines):
        """Fill the cache cheaply: each line attends to itself alone."""
        for start in range(0, len(lines), ROWS):
            some = lines[start : start + ROWS]
            paths = np.c_[slots_of(pages, range(start, start + len(some)))]
            self.step(Batch().tree([], 0, paths, wants=0), some)

    def expected(self, lines, start=0):
        queries, *stored = np.split(lines, np.cumsum(self.widths[:2]), axis=1)
        keys, values = (as_cached(x, self.cache, self.size) for x in stored)
        return attend(queries[start:], keys, values, self.size, self.scale, self.window, self.cap)


@every_cache
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (2, 2, 7), (4, 2, 32), (3, 1, 33), (9, 3, 16), (2, 1, 80), (1, 1, 256), (98, 1, 2)],
    ids=lambda shape: "{}q-{}kv-{}".format(*shape),
)
def test_a_prompt_and_then_single_rows(runner, cache, shape):
    layer = Layer(runner, cache, *shape)
    prompt = 35 if shape[0] < 10 else 3
    lines, pages = layer.lines(prompt + 2), layer.pages(prompt + 2)

    results = [layer.run(pages, lines[:prompt])]
    results += [layer.run(pages, lines[: at + 1], at) for at in (prompt, prompt + 1)]

    assert_close(np.vstack(results), layer.expected(lines))


@every_cache
@pytest.mark.parametrize("window", [0, 1, 5, 32, 33, 256, 300])
def test_long_contexts_on_scattered_pages(runner, cache, window):
    """Segments end at multiples of 256. One thread takes them in turn, and more share them out."""
    results = []
    for threads in (1, 3):
        layer = Layer(runner, cache, 2, 1, 6, window, threads)
        lines, pages = layer.lines(790), layer.pages(790)
        layer.store(pages, lines)
        for start, end in ((0, 7), (250, 262), (255, 256), (256, 257), (509, 515), (789, 790)):
            results.append(layer.run(pages, lines[:end], start))
            assert_close(results[-1], layer.expected(lines[:end], start))
    assert_same_bits(*np.split(np.vstack(results), 2))


@pytest.mark.parametrize(
    ("cache", "heads", "kv_heads", "size"),
    [
        ("fp16", 8, 1, 128),
        ("int8", 4, 2, 129),
        ("fp32", 2, 1, 65),
        ("fp32", 9, 1, 5),
        ("int8", 64, 1, 3),
        ("fp16", 130, 2, 2),
    ],
)
def test_wide_heads_and_large_groups_over_a_long_context(runner, cache, heads, kv_heads, size):
    """A GPU has one kernel for up to 8 queries, and one for up to 64 and 128 dimensions at a time.

    They cut a context after 128 and 256 positions.
    """
    layer = Layer(runner, cache, heads, kv_heads, size)
    lines, pages = layer.lines(258), layer.pages(258)
    layer.store(pages, lines)

    for start, end in ((127, 128), (128, 129), (255, 256), (257, 258), (253, 258)):
        assert_close(layer.run(pages, lines[:end], start), layer.expected(lines[:end], start))


def test_a_full_batch_of_long_and_short_sequences(runner):
    """With this much work a GPU's parts grow, so its kernel for one row takes several rounds."""
    layer = Layer(runner, "fp16", 8, 8, 2)
    lines, pages, batch = layer.lines(790), layer.pages(790), Batch()
    layer.store(pages, lines)
    lasts = [0, 128, 255, 256, *range(778, 790)]
    for last in lasts:
        batch.run(pages, [last])

    expected = [layer.expected(lines[: last + 1], last) for last in lasts]
    assert_close(layer.step(batch, lines[lasts]), np.vstack(expected))


def test_thousands_of_positions(runner):
    """One row has more parts than a wave has lanes. Many rows have more than there is room for."""
    layer = Layer(runner, "fp32", 1, 1, 2, pages=264)
    lines, pages = layer.lines(8400), layer.pages(8400)
    layer.store(pages, lines)

    assert_close(layer.run(pages, lines, 8399), layer.expected(lines, 8399))
    assert_close(layer.run(pages, lines[:1300], 700), layer.expected(lines[:1300], 700))
    lines[-1, :4] = 20  # the last score alone is far beyond the range of exp
    assert_close(layer.run(pages, lines, 8399), layer.expected(lines, 8399))


@every_cache
@pytest.mark.parametrize(("scale", "cap", "window"), [(0.5, 2, 0), (1 / 50, 50, 20)])
def test_a_soft_cap_bends_the_scores_and_unmasks_nothing(runner, cache, scale, cap, window):
    layer = Layer(runner, cache, 2, 1, 6, window, scale=scale, cap=cap)
    lines, pages = layer.lines(262), layer.pages(262)

    whole = layer.run(pages, lines)

    assert_close(whole, layer.expected(lines))
    assert_same(runner, layer.run(pages, lines, 261), whole[261:])


@every_cache
@pytest.mark.parametrize("window", [0, 40])
def test_a_long_prompt_gives_the_same_in_any_chunks(runner, cache, window):
    layer = Layer(runner, cache, 1, 1, 4, window)
    lines = layer.lines(530)
    whole = layer.run(layer.pages(530), lines)
    assert_close(whole, layer.expected(lines))

    pages, edges = layer.pages(530), [0, 1, 3, 31, 33, 130, 255, 256, 257, 500, 529, 530]
    chunks = [layer.run(pages, lines[:b], a) for a, b in itertools.pairwise(edges)]
    assert_same(runner, np.vstack(chunks), whole)


@every_cache
def test_sequences_share_a_step_and_a_prefix(runner, cache):
    layer = Layer(runner, cache)
    prefix, shared = layer.lines(PAGE), layer.pages(PAGE)
    batch, given, expected = Batch(), [], []
    # The first two follow on in length, as the rows of one sequence would.
    for start, end in ((40, 41), (41, 42), (32, 70), (270, 273)):
        lines = np.vstack([prefix, layer.lines(end - PAGE)])
        pages = shared + layer.pages(end - PAGE)
        layer.store(pages, lines[:start])
        batch.run(pages, range(start, end))
        given.append(lines[start:])
        expected.append(layer.expected(lines, start))

    assert_close(layer.step(batch, np.vstack(given)), np.vstack(expected))


@every_cache
def test_all_keys_are_stored_before_any_row_attends(runner, cache):
    layer = Layer(runner, cache)
    lines, order = layer.lines(40), layer.rng.permutation(40)

    actual = layer.step(Batch().run(layer.pages(40), order), lines[order])

    assert_close(actual, layer.expected(lines)[order])


def tree_paths(parents):
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent is not None else []), node])
    return paths


BUSH, CHAIN = [None, None, 0, 0, 1, 3, 3, 6], [None, *range(63)]


@every_cache
@pytest.mark.parametrize(
    ("context", "parents", "window"),
    [(0, BUSH, 0), (30, BUSH, 0), (32, BUSH, 3), (254, BUSH, 0), (256, BUSH, 40), (31, CHAIN, 0)],
    ids=["empty", "page", "window", "segment", "segment-window", "deepest"],
)
def test_tree_rows_equal_plain_decoding_of_each_path(runner, cache, context, parents, window):
    layer = Layer(runner, cache, 2, 2 if parents is BUSH else 1, 34, window)
    before, nodes, paths = layer.lines(context + 1)[1:], layer.lines(64), tree_paths(parents)
    pages = layer.pages(context + 64)
    slots = slots_of(layer.pages(64), layer.rng.permutation(64))
    layer.store(pages, before)

    batch = Batch().tree(pages, context, [slots[path] for path in paths])
    actual = layer.step(batch, nodes[: len(paths)])

    for path in (path for path in paths if path[-1] not in parents):
        lines = np.vstack([before, nodes[path]])
        assert_close(actual[path], layer.expected(lines, context))
        assert_same(runner, actual[path], layer.run(pages, lines, context))


@pytest.mark.parametrize(
    ("heads", "window", "trunk"), [(1, 0, 2), (3, 0, 2), (9, 0, 0), (1, 2, 1), (3, 1, 0)]
)
def test_a_trunk_and_its_branches_share_a_page_table(runner, heads, window, trunk):
    """As a verifier's rows do. A GPU then reads their context once, and their ancestors apart."""
    layer, context = Layer(runner, "int8", heads, 1, 6, window), 260
    lines, nodes = layer.lines(context + trunk), layer.lines(4)
    pages, paths = layer.pages(context + trunk + 4), tree_paths([None, 0, None, 1])
    slots = slots_of(pages, range(len(lines), len(lines) + 4))
    layer.store(pages, lines[:context])
    batch = Batch().run(pages, range(context, len(lines))) if trunk else Batch()
    batch.tree(pages, context, [slots[path] for path in paths])
    batch.rows["pages"] = 0

    actual = layer.step(batch, np.vstack([lines[context:], nodes]))

    expected = [layer.expected(lines, context)] if trunk else []
    for path in paths:
        expected.append(layer.expected(np.vstack([lines[:context], nodes[path]]), -1))
    assert_close(actual, np.vstack(expected))


@every_cache
def test_slots_are_copied_in_order(runner, cache):
    layer = Layer(runner, cache, size=40)
    lines, pages, spare = layer.lines(41), layer.pages(41), layer.pages(1)[0] * PAGE
    layer.store(pages, lines[:40])
    slot = slots_of(pages, range(40))

    swap = [(slot[3], spare), (slot[35], slot[3]), (spare, slot[0])]
    layer.session.copy_slots([*swap, (slot[7], slot[7]), (slot[3], slot[4])])
    layer.session.copy_slots([])

    lines[[3, 0, 4]] = lines[[35, 3, 35]]
    for end in (2, 6, 41):
        assert_close(layer.run(pages, lines[:end], end - 1), layer.expected(lines[:end], end - 1))


@every_cache
@pytest.mark.parametrize("sign", [1, -1])
def test_what_a_page_held_before_does_not_matter(runner, cache, sign):
    poison = sign * (65504 if cache == "fp16" else 3e38)  # the largest that it can hold
    layer = Layer(runner, cache, size=7)
    lines, fresh, used = layer.lines(37), layer.pages(64), layer.pages(64)
    layer.store(used, np.full((64, lines.shape[1]), poison))

    assert_same_bits(layer.run(used, lines[:36]), layer.run(fresh, lines[:36]))
    as_tree = Batch().tree(used, 36, [[used[1] * PAGE + 20]])
    assert_same(runner, layer.step(as_tree, lines[36:]), layer.run(fresh, lines, 36))


@every_cache
def test_scores_far_beyond_the_range_of_exp(runner, cache):
    layer = Layer(runner, cache, 2, 1, scale=1e6)
    lines, pages = layer.lines(300), layer.pages(300)
    layer.store(pages, lines)

    assert_close(layer.run(pages, lines, 290), layer.expected(lines, 290))


@pytest.mark.parametrize("bits", [(0x400, 0x7C00), (0, 0x401)], ids=["normal", "subnormal"])
def test_the_fp16_cache_rounds_to_nearest_even(runner, bits):
    halves = np.arange(*bits, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = ((halves[:-1] + halves[1:]) / 2)[::5]
    sizes = [halves[::7], ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    values = np.concatenate([[65504, 1e-10], *sizes])
    values = np.resize(np.stack([values, -values], axis=1), (len(values) // 128 + 1, 256))
    layer, count = Layer(runner, "fp16", 1, 1, 256), len(values)

    alone = Batch().tree([], 0, np.c_[:count])
    actual = layer.step(alone, np.hstack([np.zeros((count, 512)), values]))

    np.testing.assert_array_equal(actual, as_cached(values, "fp16", 256))


@pytest.mark.parametrize("column", [24, 47, 48, 71], ids=["key", "key end", "value", "value end"])
@pytest.mark.parametrize(
    ("cache", "value"),
    [*itertools.product(CACHES, [np.nan, -np.inf]), ("fp16", 65505.0), ("fp16", -1e30)],
)
def test_a_value_that_the_cache_cannot_hold_fails_the_step(runner, cache, value, column):
    layer = Layer(runner, cache, heads=2, kv_heads=2, size=12)
    lines, alone = layer.lines(3), Batch().tree([], 0, np.c_[:3])
    before = layer.step(alone, lines)
    spoiled = lines.copy()
    spoiled[1, column] = value
    with pytest.raises(_native.Failure, match="key or value is not finite") as failure:
        layer.step(alone, spoiled)
    assert failure.value.args[0] == NOT_FINITE
    assert_same_bits(layer.step(alone, lines), before)


@every_cache
def test_each_attention_has_its_own_part_of_the_cache(runner, cache):
    rng, plan, shapes = np.random.default_rng(0), Plan(), [(4, 0), (12, 3), (12, 0), (6, 0)]
    q, k, v = plan.inputs(24, 12, 12)
    for size, window in shapes:
        out = plan.add("attention", 24, a=q, b=k, c=v, head_size=size, window=window, scale=0.5)
        plan.add("tap", a=out)
    session = plan.open(runner, out, pages=3, cache=cache)
    queries = normal(rng, 34, 24)
    keys, values = rng.integers(-127, 128, size=(2, 34, 12)) / 64
    keys[:, ::3] = values[:, ::3] = 127 / 64  # so that every type of cache holds them exactly
    lines = np.hstack([queries, keys, values])

    Batch().run([2, 0], range(33), hidden=range(33)).step(session, hidden_in=lines)
    session.copy_slots([(0, PAGE)])
    outputs = Batch().run([2, 1], [33], hidden=33, wants=2).step(session, hidden_in=lines)

    expected = [attend(queries[33:], keys, values, size, 0.5, window) for size, window in shapes]
    assert_close(outputs.hidden, np.hstack(expected))
