"""Sampling against the definition that sorts the logits. Seeds are fixed, so no test is flaky."""

import itertools

import numpy as np
import pytest
from kernel_plans import Plan, every_runner, make_rows, make_samplers
from kernel_reference import normal, penalised, probabilities

from modelkiln.engine import _native
from modelkiln.engine.runners.abi import NOT_FINITE

pytestmark = every_runner

DRAWS = 2000


def open_sampler(runner, vocabulary, threads=2, max_rows=DRAWS):
    plan = Plan()
    plan.inputs(vocabulary)
    return plan.open(runner, max_rows=max_rows, threads=threads)


def draw(session, logits, count=DRAWS, seen=None, **settings):
    """`count` tokens, from one line of logits or from a line each."""
    logits, seen = np.atleast_2d(logits), seen or {}
    fields = {"seed": 1, "counter": np.arange(count), "seen": 1, "seen_count": len(seen)}
    rows = make_rows(count, hidden=np.arange(count) % len(logits), sampler=range(count), wants=0)
    indices = [0, *(number for pair in seen.items() for number in pair)]
    samplers = make_samplers(count, **fields | settings)
    return np.array(session.step(rows, indices, hidden_in=logits, samplers=samplers).tokens)


def assert_drawn_from(tokens, chances):
    counts, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any(), "a token that was ruled out was drawn"
    assert counts[expected > 12].all(), "a likely token was never drawn"
    # Pearson's test, on groups of tokens that are each expected about 20 times or more.
    order = np.argsort(chances)[np.count_nonzero(chances == 0) :]
    _, groups = np.unique((np.cumsum(expected[order]) - 1e-6) // 20, return_inverse=True)
    found, due = np.bincount(groups, counts[order]), np.bincount(groups, expected[order])
    spread = 2 / (9 * max(len(due) - 1, 1))
    limit = max(len(due) - 1, 1) * (1 - spread + 4.5 * spread**0.5) ** 3  # 4.5 sigma
    assert np.sum((found - due) ** 2 / due) < limit


def peaked_logits():
    """Twelve likely tokens, at the ends of the chunks of 256 among others, over a long tail."""
    logits = normal(np.random.default_rng(0), 530) - 6
    logits[[529, 0, 255, 256, 512, 511, 7, 300, 301, 100, 520, 33]] = 1 - np.arange(12) / 4
    return logits


def describe(settings):
    return ",".join(f"{name}={value}" for name, value in settings.items()) or "plain"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 2.5},
        {"top_k": 2},
        {"top_k": 9},
        {"top_k": 200, "temperature": 4},
        {"top_p": 0.5},
        {"top_p": 0.9, "temperature": 1.5},
        {"min_p": 0.2},
        {"top_k": 4, "top_p": 0.58},
        {"top_p": 0.7, "min_p": 0.2},
        {"temperature": 2, "top_k": 11, "top_p": 0.95, "min_p": 0.4},
    ],
    ids=describe,
)
def test_draws_follow_the_distribution(runner, settings):
    logits = peaked_logits()

    tokens = draw(open_sampler(runner, len(logits)), logits, **settings)

    assert_drawn_from(tokens, probabilities(logits, **settings))


@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 3},
        {"repetition_penalty": 0.5},
        {"presence_penalty": 1},
        {"frequency_penalty": 0.4},
        {"repetition_penalty": 2, "presence_penalty": -0.7, "frequency_penalty": 0.6},
    ],
    ids=describe,
)
def test_penalties_come_before_the_other_settings(runner, penalties):
    logits = np.array([1.5, -0.6, 1.1, 0.3, -0.2, 0.8, 0.1, -0.5])
    seen, settings = {0: 0, 1: 0, 2: 1, 5: 3, 7: 2}, {"temperature": 0.8, "top_k": 6}

    tokens = draw(open_sampler(runner, 8), logits, seen=seen, **penalties, **settings)

    assert_drawn_from(tokens, probabilities(penalised(logits, seen, **penalties), **settings))


@pytest.mark.parametrize("vocabulary", [1, 7, 32, 255, 256, 257, 5000])
def test_each_way_of_asking_for_the_likeliest_token(runner, vocabulary):
    logits = normal(np.random.default_rng(vocabulary), 8, vocabulary) - 50
    logits[0, 0] = logits[1, -1] = -40
    session = open_sampler(runner, vocabulary, max_rows=8)

    ways = [("temperature", 0), ("temperature", 1e-37), ("top_k", 1), ("top_p", 0), ("min_p", 1)]
    for name, value in ways:
        tokens = draw(session, logits, 8, **{name: value})
        np.testing.assert_array_equal(tokens, logits.argmax(axis=1), err_msg=name)


def test_greedy_takes_the_first_of_equals_and_top_k_keeps_them_all(runner):
    logits, equals = np.zeros(300), [70, 71, 290]
    logits[equals] = 1
    session = open_sampler(runner, 300)

    assert draw(session, logits, 1, temperature=0) == [70]
    assert set(draw(session, logits, 100, top_k=2)) == set(equals)


@pytest.mark.parametrize(
    "settings", [{"top_k": 7}, {"top_k": 8}, {"top_k": 2**31 - 1}], ids=describe
)
def test_top_k_may_reach_the_vocabulary(runner, settings):
    logits = np.arange(8) / 8

    tokens = draw(open_sampler(runner, 8), logits, 400, **settings)

    assert_drawn_from(tokens, probabilities(logits, **settings))


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 5}, {"top_p": 0.99}, {"temperature": 1e30}, {"temperature": 3e38}],
    ids=describe,
)
def test_minus_infinity_is_never_drawn(runner, settings):
    logits = np.full(530, -np.inf)
    logits[[3, 200, 529]] = [0, 1, 0.5]

    tokens = draw(open_sampler(runner, 530), logits, 200, **settings)

    assert_drawn_from(tokens, probabilities(logits, **settings))


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_a_status(runner, temperature):
    session, good = open_sampler(runner, 530), peaked_logits()
    spoilt = [np.full(530, -np.inf), np.full(530, np.nan)]
    for token in (0, 13, 256, 529):
        spoilt += [np.where(np.arange(530) == token, value, good) for value in (np.nan, np.inf)]

    for logits in spoilt:
        with pytest.raises(_native.Failure, match="not finite") as failure:
            draw(session, [good, logits], 2, temperature=temperature)
        assert failure.value.args[0] == NOT_FINITE

    assert draw(session, good, 1, temperature=0) == [529]


def uniforms(seed, counter):
    """SplitMix64."""

    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    for state in itertools.count(mix(mix(seed) + counter), 0x9E3779B97F4A7C15):
        yield mix((state + 0x9E3779B97F4A7C15) % 2**64) / 2**64


def token_for(numbers, chances, nucleus):
    """The first draw within the nucleus, each among those likelier than the last."""
    tokens = np.flatnonzero(chances)
    while True:
        number = next(numbers)
        edges = np.cumsum(chances[tokens]) / chances[tokens].sum()
        assert np.abs(edges - number).min() > 2e-6, "rounding could decide this draw"
        token = tokens[np.searchsorted(edges, number)]
        if nucleus[token]:
            return token
        tokens = tokens[chances[tokens] > chances[token]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 40, "temperature": 3},
        {"top_k": 300, "temperature": 9},
        {"top_p": 0.3},
        {"top_k": 100, "top_p": 0.8, "min_p": 0.05, "temperature": 2},
    ],
    ids=describe,
)
def test_a_seed_gives_the_same_token_on_every_runner(runner, settings):
    """There are more chunks of logits, and more seen tokens, than a GPU's block has threads."""
    rng = np.random.default_rng(0)
    logits, likely = rng.permutation(66_001) / 2**14 - 24, rng.permutation(66_000)[:400] + 1
    logits[likely] = rng.permutation(400) / 32 - 6
    logits[-1] = 6.51
    seen, penalty = dict.fromkeys(likely[:200].tolist(), 1), {"presence_penalty": 1 / 64 - 1}
    session = open_sampler(runner, len(logits), max_rows=6)

    tokens = draw(session, logits, 6, seen, **settings, **penalty)

    logits = penalised(logits, seen, **penalty)
    chances, nucleus = (probabilities(logits, **settings | last) for last in ({"top_p": 1}, {}))
    expected = [token_for(uniforms(1, counter), chances, nucleus) for counter in range(6)]
    assert tokens.tolist() == expected


def test_seeds_and_counters_give_independent_draws(runner):
    session, logits, numbers = open_sampler(runner, 4), np.zeros(4), np.arange(DRAWS, dtype="u8")
    by_counter = draw(session, logits)
    by_seed = draw(session, logits, seed=numbers, counter=0)
    by_high_bits = draw(session, logits, seed=numbers << 40, counter=0)
    next_seed = draw(session, logits, seed=2)

    neighbours = [(tokens[::2], tokens[1::2]) for tokens in (by_counter, by_seed, by_high_bits)]
    for first, second in [*neighbours, (by_counter, next_seed), (by_counter[1:], next_seed[:-1])]:
        assert_drawn_from(4 * first + second, np.full(16, 1 / 16))


def test_a_draw_depends_on_neither_the_batch_nor_the_threads(runner):
    logits, settings = peaked_logits(), {"temperature": 2, "top_k": 40, "top_p": 0.8}
    session = open_sampler(runner, 530, threads=1)
    alone = np.hstack([draw(session, logits, 1, counter=n, **settings) for n in range(48)])
    assert len(set(alone)) > 5

    for threads in (2, 3, 8):
        session = open_sampler(runner, 530, threads)
        together = draw(session, logits, 48, counter=np.arange(48)[::-1], **settings)
        np.testing.assert_array_equal(together[::-1], alone)


def test_a_row_gets_its_logits_as_they_were_before_sampling(runner):
    logits = peaked_logits()[None]
    samplers = make_samplers(1, repetition_penalty=2, seen=1, seen_count=1)

    outputs = open_sampler(runner, 530).step(
        make_rows(1, hidden=0, sampler=0), [0, 529, 1], hidden_in=logits, samplers=samplers
    )

    np.testing.assert_array_equal(outputs.logits, logits.astype(np.float32))
