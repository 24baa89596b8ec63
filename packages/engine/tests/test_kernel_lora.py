"""Adapters in a linear, against NumPy, and what a runner makes of a damaged one."""

from dataclasses import replace

import numpy as np
import pytest
from kernel_plans import Plan, assert_close, assert_same, assert_same_bits, every_runner
from kernel_reference import (
    ACTIVATIONS,
    ARITHMETICS,
    Matrix,
    clear_of_ties,
    gate_order,
    normal,
    padded,
    rms_norm,
    round_to_int8,
)

from modelkiln.engine import _native
from modelkiln.engine.lora.fitting import Update
from modelkiln.engine.lora.layout import pack_adapter
from modelkiln.engine.runners import abi
from modelkiln.engine.runners.abi import NONE

pytestmark = every_runner

INPUTS, LINEAR = 70, 1


def update(rng, module, rows, rank, dora=False, inputs=INPUTS):
    """fp16 holds these values, times a power of two far below its own range."""
    down, up = (normal(rng, *shape).astype("f2") for shape in ((rank, inputs), (len(rows), rank)))
    gains = rng.uniform(0.5, 2, len(rows)).astype("f4") if dora else None
    return Update(LINEAR, module, rows, down.astype("f4") * 2**26, up.astype("f4") / 2**30, gains)


def adapted(totals, x, updates):
    totals = totals.copy()
    for one in updates:
        totals[:, one.rows] += x @ one.down.T @ one.up.T
        totals[:, one.rows] *= 1 if one.gains is None else one.gains
    return totals


@pytest.mark.parametrize("arithmetic", ["fp32", "q8", "q4-int8"])
@pytest.mark.parametrize("gated", [False, True])
def test_rows_with_different_adapters_match_numpy_and_their_solo_runs(runner, arithmetic, gated):
    rng, plan, (storage, int8) = np.random.default_rng(0), Plan(), ARITHMETICS[arithmetic]
    outputs, count = 56, 140
    matrix = Matrix.random(rng, storage, outputs, INPUTS)
    modules = np.split(np.arange(outputs), [20, 48])  # two share a strip
    if gated:
        matrix = matrix.gating(Matrix.random(rng, storage, outputs, INPUTS))
        order = gate_order(np.full(outputs, 1), np.full(outputs, 2))
        modules = [np.flatnonzero(order == which) for which in (1, 2)]
    norm, bias = normal(rng, INPUTS), normal(rng, len(matrix.values))
    stored = {"norm": plan.floats(norm), "bias": plan.floats(padded(bias, 32))}
    ending = {"gated": gated, "activation": "silu", "int8_input": int8, "epsilon": 0.25}
    a = plan.inputs(INPUTS, 40)[0]
    plan.add("linear", outputs, a=a, weight=plan.matrix(matrix), **stored, **ending)
    adapters = [
        [update(rng, str(i), rows, 3 + 7 * i) for i, rows in enumerate(modules)],
        [update(rng, "last", modules[-1], 1, dora=True)],
        [],
    ]
    sessions = [plan.open(runner, threads=threads) for threads in (3, 1)]
    for session in sessions:
        numbers = [session.native.add_adapter(pack_adapter(plan.ops, own)) for own in adapters]
    chosen = np.repeat([0, NONE, 1, 0, 2, 1, 0], [37, 2, 1, 1, 5, 19, 75])
    x = clear_of_ties(rng, count, INPUTS, prepare=lambda x: rms_norm(x, norm, 0.25))
    fence = np.full((count, 40), np.nan)

    together = sessions[0].apply(x, fence, adapter=chosen)

    normed = rms_norm(x, norm, 0.25)
    totals = (round_to_int8(normed) if int8 else normed) @ matrix.values.T
    for number, updates in zip(numbers, adapters, strict=True):
        own = chosen == number
        totals[own] = adapted(totals[own], normed[own], updates)
    expected = ACTIVATIONS["silu"](totals + bias)
    if gated:
        expected = expected[:, modules[0]] * (totals + bias)[:, modules[1]]
    assert_close(together, expected)
    for session in sessions:
        for rows in ([0], [36], [37], [39], [40], [64], [127, 128, 139]):
            alone = session.apply(x[rows], fence[rows], adapter=chosen[rows])
            assert_same(runner, alone, together[rows])


@pytest.mark.parametrize("arithmetic", ["fp32", "q4-int8"])
def test_an_adapter_on_a_long_aligned_input(runner, arithmetic):
    """A GPU reads such an input in place, and splits it. Dropping rows moves the adapted ones."""
    rng, plan, (storage, int8) = np.random.default_rng(0), Plan(), ARITHMETICS[arithmetic]
    inputs, outputs = 1100, 20
    matrix, norm = Matrix.random(rng, storage, outputs, inputs), normal(rng, inputs)
    stored = {"weight": plan.matrix(matrix), "norm": plan.floats(norm), "epsilon": 0.25}
    (a,) = plan.inputs(inputs)
    plan.add("select")
    plan.add("linear", outputs, a=a, int8_input=int8, **stored)
    updates = [replace(update(rng, "m", np.arange(outputs), 9, dora=True, inputs=inputs), op=2)]
    session = plan.open(runner, max_rows=12, threads=1)
    number = session.native.add_adapter(pack_adapter(plan.ops, updates))
    x = clear_of_ties(rng, 12, inputs, prepare=lambda x: rms_norm(x, norm, 0.25))
    normed, chosen = rms_norm(x, norm, 0.25), np.tile([NONE, number, number], 4)
    expected = (round_to_int8(normed) if int8 else normed) @ matrix.values.T
    expected[chosen == number] = adapted(expected, normed, updates)[chosen == number]

    for dropped in (1, 8, 11):
        wants = abi.WANT_LOGITS * (np.arange(12) >= dropped)
        assert_close(session.apply(x, adapter=chosen, wants=wants), expected[dropped:])


def test_a_damaged_or_dropped_adapter_is_refused_and_the_session_lives_on(runner):
    rng, plan = np.random.default_rng(0), Plan()
    (a,) = plan.inputs(INPUTS)
    plan.add("linear", 40, a=a, weight=plan.matrix(Matrix.random(rng, "fp32", 40, INPUTS)))
    good = bytes(pack_adapter(plan.ops, [update(rng, "m", np.arange(40), 6, dora=True)]))
    session, x = plan.open(runner, threads=1), normal(rng, 1, INPUTS)
    expected = session.apply(x, adapter=session.native.add_adapter(good))
    names = ["down", "up", "starts", "gains", "type", "rank", "depth", "scale"]
    record = dict(zip(names, abi.LORA.unpack_from(good, abi.LORA.size), strict=True))
    wrong = {name: [-64, 32, len(good) - len(good) % 64 + 64, 2**62] for name in names[:4]}
    wrong |= {"type": [2], "rank": [-4, 7, 2**30], "depth": [0, 9], "scale": [np.nan]}

    def with_record(index, **changed):
        data = bytearray(good)
        abi.LORA.pack_into(data, index * abi.LORA.size, *(record | changed).values())
        return data

    damaged = [with_record(LINEAR, **{name: one}) for name in wrong for one in wrong[name]]
    damaged += [with_record(0), good[:-1], good[:50]]
    for start in (-2, 3):
        damaged.append(bytearray(good))
        np.frombuffer(damaged[-1], np.int32)[record["starts"] // 4 + 3] = start
    for data in damaged:
        number = session.native.add_adapter(data)
        with pytest.raises(_native.Failure, match=r"adapter 1 (does not fit|is misaligned or cut)"):
            session.apply(x, adapter=number)
        session.native.drop_adapter(number)
    with pytest.raises(_native.Failure, match="no adapter 1"):
        session.apply(x, adapter=1)
    assert_same_bits(session.apply(x, adapter=0), expected)
