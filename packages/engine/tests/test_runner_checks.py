"""A runner answers a bad plan or step with a status that names the problem, and lives on."""

from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from kernel_plans import (
    Batch,
    Plan,
    assert_same_bits,
    every_runner,
    make_rows,
    make_samplers,
    split,
)
from kernel_reference import Matrix, normal, rotary_tables

from modelkiln.engine import _native
from modelkiln.engine.plan import Kind, Op, Tensor, View
from modelkiln.engine.runners import abi

pytestmark = every_runner

MOST = 2**31 - 1
EMBED, HIDDEN_IN, ADD, NORM, LINEAR, ROTARY, ATTENTION, TAP, SELECT, SIGMOID = range(10)
POSITION, MAP = 10, 11


def good_plan():
    """Ten tokens, 40 positions, and the operations named above."""
    rng, plan = np.random.default_rng(0), Plan()
    x = plan.add("embed", 16, weight=plan.matrix(Matrix.random(rng, "fp16", 10, 16)))
    x = plan.add("add", 16, a=x, b=plan.inputs(16)[0])
    y = plan.add("norm", 16, a=x, norm=plan.floats(normal(rng, 8)), epsilon=1e-3)
    weight = plan.matrix(Matrix.random(rng, "q4", 16, 16))
    extras = {"bias": plan.floats(normal(rng, 32)), "norm": plan.floats(normal(rng, 16)), "b": x}
    extras["shift"] = plan.floats(normal(rng, 16))
    x = plan.add("linear", 16, a=y, weight=weight, int8_input=True, **extras)
    cosines, sines = map(plan.floats, rotary_tables(40, 2))
    q = plan.add("rotary", 16, a=x, weight=cosines, bias=sines, head_size=4, axis_ends=(1, 2))
    k, v = split(x, 8, 8)
    x = plan.add("attention", 16, a=q, b=k, c=v, head_size=4, window=9, scale=1)
    plan.add("tap", a=x)
    plan.add("select")
    x = plan.add("sigmoid", 16, a=x)
    plan.add("position", 16, weight=plan.matrix(Matrix.random(rng, "q8", 50, 16)))
    plan.add("map", 16, a=x, activation="gelu_erf", scale=0.5, cap=2)
    return plan


def create(runner, plan=None, **changes):
    plan = plan or good_plan()
    settings = {
        "ops": b"".join(map(abi.pack_op, plan.ops)),
        "buffer_widths": plan.widths,
        "weights": plan.weights,
        "logits": (len(plan.widths) - 1, 0, 16),
        "max_rows": 4,
        "pages": 2,
        "cache_type": abi.TYPES["fp16"],
        "threads": 1,
    }
    return runner.session(**settings | changes)


def good_step():
    """A plain row with a sampler, and a tree row with an embedding."""
    batch = Batch().run([1, 0], [32], token=9, hidden=1, sampler=0, wants=3)
    batch.tree([1], 5, [[7, 8]], embedding=0, hidden=0)
    return {
        "rows": batch.rows,
        "indices": np.array([*batch.indices, 15, 2], np.int32),  # 1 0 | 1 | 7 8 | 15 2
        "samplers": make_samplers(1, seen=5, seen_count=1, top_k=3, top_p=0.9),
        "logits": np.zeros(32, np.float32),
        "embeddings": np.ones(16, np.float32),
        "hidden_in": np.ones(32, np.float32),
        "hidden_out": np.zeros(16, np.float32),
    }


def assert_refused(message, call, *arguments, status=abi.INVALID, **options):
    with pytest.raises(_native.Failure, match=message) as failure:
        call(*arguments, **options)
    assert failure.value.args[0] == status


BAD_SETTINGS = [
    ("max_rows", [0, -1, MOST], "number of rows"),
    ("threads", [0, -1, MOST], "number of threads"),
    ("pages", [0, -1, MOST], "number of pages"),
    ("cache_type", [-1, abi.TYPES["bf16"], abi.TYPES["q8"], 6], "cache's type"),
    ("ops", [b""], "number of operations"),
    ("buffer_widths", [[], [16] * 5000], "number of buffers"),
    ("buffer_widths", [[16] * 7 + [0], [MOST] * 8], "buffer's width"),
    ("logits", [(-1, 0, 16), (10, 0, 16)], "buffer does not exist"),
    ("logits", [(7, 0, 0), (7, 0, 17)], "outside its buffer"),
    ("logits", [(7, 1, 15)], "do not start a buffer"),
    ("ops", [b"".join(map(abi.pack_op, good_plan().ops[:MAP]))], "nothing has written the logits"),
    ("weights", [b"", good_plan().weights[:-1]], "outside the weights"),
]

# An operation, one of its fields or a part of one, and values for it.
BAD_OPERATIONS = [
    (EMBED, "weight.offset", [-64, 32, 2**20, 2**63 - 64], "outside the weights"),
    (EMBED, "weight.rows", [0, -1, MOST], "shape is out of range"),
    (EMBED, "weight.rows", [2**24], "outside the weights"),
    (EMBED, "weight.storage", ["int8"], "type is unknown"),
    (EMBED, "weight.columns", [15], "wrong width"),
    (EMBED, "gated", [True], "flag is unknown"),
    (HIDDEN_IN, "out", [None, View(10, 0, 16)], "buffer does not exist"),
    (HIDDEN_IN, "out", [View(1, 1, 15)], "does not start a buffer"),
    (ADD, "a.offset", [-1, 1, MOST], "outside its buffer"),
    (ADD, "a.width", [0, -1, MOST], "outside its buffer"),
    (ADD, "b.width", [15], "wrong width"),
    (ADD, "b", [None], "buffer does not exist"),
    (ADD, "b.buffer", [2], "also an input"),
    (ADD, "b.buffer", [3], "nothing has written an input"),
    (TAP, "a.buffer", [7], "nothing has written an input"),
    (NORM, "norm.columns", [3, 32], "groups do not fill"),
    (NORM, "norm.columns", [0], "shape is out of range"),
    (NORM, "epsilon", [-1, np.nan, np.inf], "epsilon is out"),
    (NORM, "norm.storage", ["fp16"], "wrong type or shape"),
    (NORM, "norm", [None], "wrong type or shape"),
    (LINEAR, "weight.rows", [15, 32], "wrong width"),
    (LINEAR, "weight.columns", [15, 32], "wrong width"),
    (LINEAR, "weight.storage", ["fp16"], "int8 inputs meet float weights"),
    (LINEAR, "gated", [True], "wrong width"),
    (LINEAR, "interleaved", [True], "flag is unknown"),
    (LINEAR, "bias.columns", [16], "wrong type or shape"),
    (LINEAR, "norm.columns", [8], "wrong type or shape"),
    (LINEAR, "b.buffer", [4], "also an input"),
    (ROTARY, "head_size", [0, -4, 5, 512], "heads' size"),
    (ROTARY, "head_size", [2], "wider than a head"),
    (ROTARY, "bias.rows", [39], "wrong type or shape"),
    (ROTARY, "axis_ends", [(-1, 2), (2, 1), (2, 3)], "axes"),
    (ATTENTION, "head_size", [0, 3, 16], "heads' size"),
    (ATTENTION, "c.width", [4], "wrong width"),
    (ATTENTION, "window", [-1], "window is out"),
    (ATTENTION, "scale", [np.nan, np.inf], "scale is out"),
    (ATTENTION, "cap", [np.nan, np.inf, 3e38], "cap is out"),
    (ATTENTION, "activation", ["silu"], "activation is unknown"),
    (EMBED, "scale", [np.nan], "scale is out"),
    (EMBED, "cap", [1], "cap is out"),
    (ADD, "scale", [2], "scale is out"),
    (ADD, "shift", [Tensor(0, "fp32", 1, 16)], "shift has no norm"),
    (NORM, "shift", [Tensor(0, "fp32", 1, 16), Tensor(0, "fp16", 1, 8)], "wrong type or shape"),
    (NORM, "b", [View(0, 0, 15)], "wrong width"),
    (LINEAR, "shift.offset", [2**20], "outside the weights"),
    (LINEAR, "norm", [None], "shift has no norm"),
    (POSITION, "weight.columns", [15], "wrong width"),
    (POSITION, "weight.rows", [2**24], "outside the weights"),
    (MAP, "a.width", [15], "wrong width"),
    (MAP, "cap", [np.inf], "cap is out"),
    (TAP, "a.width", [17], "outside its buffer"),
]

# One of good_step's arrays, a place in it, and values for that.
BAD_STEPS = [
    ("rows.token", 0, [-2, 10, MOST], "a token is"),
    ("rows.token", 1, [0], "embedding that would not be used"),
    ("rows.embedding", 1, [-1, 1, MOST], "embedding's line"),
    ("rows.hidden", 0, [-1, 2, MOST], "hidden state's line"),
    ("rows.adapter", 0, [0], "no adapter"),
    ("rows.slot", 0, [-1, 64], "a slot is"),
    ("rows.slot", 0, [1, 32], "not the last"),
    ("rows.slot", 1, [7], "not the last"),
    *(("rows.position", (1, axis), [-1, 40], "a position is") for axis in range(3)),
    ("rows.pages", 0, [-1, 6, MOST], "page table lies outside"),
    ("rows.pages", 1, [3], "a page is"),
    ("rows.context", 0, [-1, 65, MOST], "context's length"),
    ("rows.context", 0, [0], "not the last"),
    ("rows.ancestors", 1, [-1, 6, MOST], "ancestors lies outside"),
    ("rows.ancestor_count", 1, [-1, 65], "number of ancestors"),
    ("rows.wants", 0, [-1, 4], "what a row wants"),
    ("rows.wants", 1, [3], "hidden states have room"),
    ("rows.sampler", 0, [-2, 1], "a sampler is"),
    ("indices", 0, [-1, 2], "a page is"),
    ("indices", 3, [-1, 64], "a slot is"),
    ("indices", 5, [-1, 16], "a seen token"),
    ("indices", 6, [-1], "a seen token's count"),
    ("samplers.seen", 0, [-1, 6, MOST], "seen tokens lies outside"),
    ("samplers.seen_count", 0, [-1, 2, MOST], "seen tokens lies outside"),
    ("samplers.top_k", 0, [-1], "setting"),
    ("samplers.temperature", 0, [-1, np.nan, np.inf], "setting"),
    ("samplers.top_p", 0, [-0.1, 1.1, np.nan], "setting"),
    ("samplers.min_p", 0, [-0.1, 1.1, np.nan], "setting"),
    ("samplers.repetition_penalty", 0, [0, -1, np.inf], "setting"),
    ("samplers.presence_penalty", 0, [np.nan], "setting"),
    ("samplers.frequency_penalty", 0, [-np.inf], "setting"),
]


def test_bad_settings(runner):
    for name, values, message in BAD_SETTINGS:
        for value in values:
            assert_refused(message, create, runner, **{name: value})


def test_bad_operations(runner):
    good = good_plan().ops
    for index, path, values, message in BAD_OPERATIONS:
        field, _, part = path.partition(".")
        for value in values:
            new = getattr(good[index], field)._replace(**{part: value}) if part else value
            ops = [*good[:index], replace(good[index], **{field: new}), *good[index + 1 :]]
            packed = b"".join(map(abi.pack_op, ops))
            assert_refused(f"operation {index} .*{message}", create, runner, ops=packed)


def test_operations_that_do_not_go_together(runner):
    ops = good_plan().ops
    uneven = replace(ops[ATTENTION], b=View(4, 0, 12), c=View(4, 4, 12))
    for extra, message in (
        ([Op("select"), ops[ATTENTION]], "attention follows"),
        ([Op("hidden_in", out=View(1, 0, 8))], "disagree on an input's width"),
        ([uneven], "do not share"),
    ):
        packed = b"".join(map(abi.pack_op, [*ops[:SELECT], *extra]))
        assert_refused(message, create, runner, ops=packed)
    for name, word, values in (
        ("kind", 36, (-1, len(get_args(Kind)))),
        ("activation", 38, (-1, 4)),
    ):
        for value in values:
            words = np.frombuffer(abi.pack_op(ops[MAP]), np.int32).copy()
            words[word] = value
            assert_refused(f"{name} is unknown", create, runner, ops=words.tobytes())


def test_a_position_past_a_learned_table(runner):
    plan = good_plan()
    plan.ops = [plan.ops[POSITION]]

    assert_refused("position is 50.* below 50", plan.open(runner).step, make_rows(1, position=50))


def test_a_cache_too_big_for_any_machine(runner):
    plan = Plan()
    (x,) = plan.inputs(2**20)
    plan.add("attention", x.width, a=x, b=x, c=x, head_size=256)

    assert_refused("too big", create, runner, plan, pages=2**24, status=abi.NO_MEMORY)


def test_bad_steps_change_nothing(runner):
    session, before, after = create(runner), good_step(), good_step()
    tokens = session.step(**before)

    for path, place, values, message in BAD_STEPS:
        name, _, field = path.partition(".")
        for value in values:
            step = good_step()
            (step[name][field] if field else step[name])[place] = value
            assert_refused(message, session.step, **step)
            assert not step["logits"].any()
    for changes, message in (
        ({"rows": before["rows"][[0] * 5]}, "number of rows"),
        ({"logits": np.zeros(31, np.float32)}, "logits have room"),
        ({"logits": None}, "logits have room"),
        ({"hidden_out": None}, "hidden states have room"),
        ({"hidden_in": np.ones(31, np.float32)}, "hidden state's line"),
        ({"embeddings": None}, "embedding's line"),
        ({"samplers": None}, "a sampler is"),
        ({"indices": b""}, "lies outside"),
    ):
        assert_refused(message, session.step, **good_step() | changes)
    for pairs in ([(8, 7), (0, 64)], [(8, 7), (-1, 0)]):
        assert_refused("a slot is", session.copy_slots, np.array(pairs, np.int32))

    assert session.step(**after) == tokens
    assert_same_bits(after["logits"], before["logits"])


def test_a_row_may_not_bring_or_want_what_the_plan_lacks(runner):
    plan = good_plan()
    del plan.ops[EMBED + 1 :]
    step = plan.open(runner).step

    assert_refused("takes none", step, make_rows(1, token=0, hidden=0), hidden_in=np.ones(16))
    assert_refused("taps no hidden states", step, make_rows(1, token=0, wants=abi.WANT_HIDDEN))


def test_whatever_passes_the_checks_runs(runner):
    """Changes one number at random. A gap in the checks is a crash, or a sanitizer's report."""
    rng, plan, ran = np.random.default_rng(0), good_plan(), 0
    good = np.frombuffer(b"".join(map(abi.pack_op, plan.ops)), np.int32)
    for _ in range(200):
        ops, step = good.copy(), good_step()
        words = [ops, ops, step["rows"].view(np.int32), step["indices"]][rng.integers(4)]
        at = rng.choice(np.flatnonzero(words > 0))
        old = int(words[at])
        words[at] = rng.choice([0, -1, old - 1, old + 1, old // 2, old + 64, MOST, -MOST - 1])
        with suppress(_native.Failure):
            create(runner, plan, ops=ops).step(**step)
            ran += 1
    assert 10 < ran < 150
