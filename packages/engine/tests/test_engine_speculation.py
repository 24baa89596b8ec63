"""With a tree forced on every step, an answer is still that of plain decoding."""

import json
from dataclasses import replace

import numpy as np
import pytest
from engine_drafters import Oracle
from engine_graphs import Graph, decoder, lookup, tokens
from engine_vision import Model, ask, noise, tokenizer
from spelled_graphs import LongRope, spelled
from test_engine_generation import EOS, words

from modelkiln.contract import InputError, LimitError, RunnerError
from modelkiln.engine import Engine, build
from modelkiln.engine.plan import Op, Plan
from modelkiln.engine.speculation import eagle
from modelkiln.engine.speculation.drafter import ROOT, Budget, Node
from modelkiln.engine.speculation.lookup import PromptLookup

PENALTIES = {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.7}
SAMPLING = [
    {},
    PENALTIES,
    {"temperature": 1.0, "seed": 5},
    {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "seed": 6} | PENALTIES,
]


def plainly(folder, prompts, **options):
    """Each answer, and an oracle that knows them."""
    with Engine.load(folder, 1, prefix_cache=False) as engine:
        answers = [engine.generate(prompt, **options) for prompt in prompts]
        ids = [engine._read(prompt)[0] for prompt in prompts]
        texts = [start + done.token_ids for start, done in zip(ids, answers, strict=True)]
        return answers, Oracle(texts, vocabulary=engine._plan.logits.width)


def together(engine, prompts, **options):
    streams = [engine.stream(prompt, **options) for prompt in prompts]
    return [stream.completion(list(stream)) for stream in streams]


@pytest.mark.parametrize("options", SAMPLING)
@pytest.mark.parametrize("size", [2, 9, 60])
def test_alone_in_a_batch_and_from_the_prefix_cache(llama_folder, options, size):
    prompts, options = [tokens(n) for n in (1, 7, 33, 300, 62)], options | {"max_tokens": 45}
    expected, oracle = plainly(llama_folder, prompts, **options)
    with Engine.load(llama_folder, 1, speculation=oracle, tree_size=size) as engine:
        answers = together(engine, prompts, **options)
        assert answers == expected
        # These start from pages that accepted guesses were copied into.
        longer = [prompt + done.token_ids for prompt, done in zip(prompts, answers, strict=True)]
        again = [engine.generate(prompt, max_tokens=5) for prompt in longer]
        assert again == plainly(llama_folder, longer, max_tokens=5)[0]
        assert all(done.cached_tokens for done in again)
        assert oracle.open == 0
    for tally in (done.acceptance for done in answers):
        assert 1 + tally.steps + tally.accepted == 45
        assert 0 < tally.accepted < tally.drafted <= tally.verifications * (size - 1)
        assert tally.tokens_per_verification == 1 + tally.accepted / tally.verifications


@pytest.mark.parametrize(
    ("model", "kv_dtype"), [({"windows": [8, -1]}, "fp32"), ({"storage": "q8"}, "int8")]
)
def test_up_to_the_end_of_a_full_cache(built, model, kv_dtype):
    folder = built(decoder(**model), kv_dtype=kv_dtype, max_kv_cache_capacity=64, max_batch_size=2)
    prompts = [tokens(length) for length in (3, 30, 58, 62, 63)]
    expected, oracle = plainly(folder, prompts)
    with Engine.load(folder, 2, speculation=oracle, tree_size=30) as engine:
        assert together(engine, prompts) == expected
    assert [len(done.token_ids) for done in expected] == [61, 34, 6, 2, 1]


@pytest.mark.parametrize(
    "options",
    [{}, {"max_tokens": 4}, {"stop": "ND"}, {"stop": "cat sa"}, {"ignore_eos": True}],
    ids=["end token", "limit", "stop", "spanning stop", "full cache"],
)
def test_an_ending_inside_a_draft(built, options):
    files = {"tokenizer": words(), "tokenizer_config": {"eos_token": "<eos>"}}
    folder = built(lookup(np.roll(np.eye(10), 1, axis=1)), files, max_kv_cache_capacity=50)
    prompt = [*range(10), *range(10), 0]  # so that lookup guesses right, past the end token
    with Engine.load(folder, 1) as plain:
        expected, pieces = plain.generate(prompt, **options), list(plain.stream(prompt, **options))
    with Engine.load(folder, 1, speculation="lookup", tree_size=60) as engine:
        done = engine.generate(prompt, **options)
        assert (done, list(engine.stream(prompt, **options))) == (expected, pieces)
    assert done.acceptance.verifications == 1 and done.acceptance.accepted >= 2
    assert options or done.token_ids[-1] == EOS


def test_sampling_keeps_the_distribution(built):
    logits, draws = np.random.default_rng(0).normal(0, 0.8, (3, 3)), 1500
    folder = built(lookup(logits))
    follows = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    expected = draws * np.einsum("a,ab,bc,cd->bcd", follows[0], follows, follows, follows)
    counts, accepted = np.zeros((3, 3, 3)), 0
    with Engine.load(folder, 1, speculation="lookup", tree_size=4) as engine:
        for seed in range(draws):
            done = engine.generate([1, 1, 2, 2, 0, 0], max_tokens=4, temperature=1, seed=seed)
            counts[tuple(done.token_ids[1:])] += 1
            accepted += done.acceptance.accepted
    assert 0.3 * draws < accepted < 1.7 * draws
    assert ((counts - expected) ** 2 / expected).sum() < 54.1  # chi-squared: 26 degrees, p = 0.001


def test_across_long_ropes_switch(built):
    folder, prompts = built(spelled(LongRope, positions=64)), [tokens(n) for n in (5, 17, 20, 25)]
    expected, oracle = plainly(folder, prompts, max_tokens=30)
    oracle.right = 1
    with Engine.load(folder, 1, speculation=oracle, tree_size=20) as engine:
        assert together(engine, prompts, max_tokens=30) == expected


def test_after_an_image(tmp_path):
    folder = build(Model().save(tmp_path / "bundle"), tmp_path / "engine")
    prompts = [ask(noise(8, 8), "w1")]
    expected, oracle = plainly(folder, prompts, max_tokens=20)
    with Engine.load(folder, 1, speculation=oracle, tree_size=9) as engine:
        (done,) = together(engine, prompts, max_tokens=20)
    assert [done] == expected and done.acceptance.accepted


def test_a_guess_that_overflows_does_no_harm(built):
    g = Graph()
    x = g.embed(200, 16)
    g.tensors["table"][199] = 1e30
    squared = g.op("Mul", x, x)
    g.finish(g.linear("head", g.attention("attention", x, squared, squared, 1, 1, 16), 16, 199))
    folder, prompts = built(g), [tokens(5, 199)]
    expected, oracle = plainly(folder, prompts, max_tokens=9)
    oracle.tree = lambda *_: [Node(199, ROOT, 1.0)]
    with Engine.load(folder, 1, speculation=oracle, tree_size=2) as engine:
        assert together(engine, prompts, max_tokens=9) == expected
        with pytest.raises(RunnerError, match="overflow"):
            engine.generate([199])


def test_an_interrupted_verification_loses_nothing(llama_folder):
    (expected,), oracle = plainly(llama_folder, [tokens(9)], max_tokens=40)
    with Engine.load(llama_folder, 1, speculation=oracle, tree_size=9) as engine:
        steps, found = [], []

        def interrupt(*_):
            steps.append(None)
            if len(steps) % 2:
                raise KeyboardInterrupt

        stream, engine._scheduler.observe = engine.stream(tokens(9), max_tokens=40), interrupt
        while len(found) < 40:
            try:
                found += next(stream).token_ids
            except KeyboardInterrupt:
                continue
    assert found == expected.token_ids


def test_a_drafter_reads_the_hidden_states_of_every_token_but_the_last(llama_folder, monkeypatch):
    plan = Plan.read(llama_folder / "plan.json")
    at = next(at for at, op in enumerate(plan.ops) if op.kind == "attention") + 1
    ops = (*plan.ops[:at], Op("tap", a=plan.ops[at - 1].out), *plan.ops[at:])
    prompts = [tokens(70) + tokens(length) for length in (1, 2, 3, 4)]
    _, oracle = plainly(llama_folder, prompts, max_tokens=30)
    monkeypatch.setattr(eagle, "with_taps", lambda *_: replace(plan, ops=ops))
    seen, guess = {}, oracle.tree

    def tree(ids, states, budget):
        seen[tuple(ids[:-1])] = states(0, len(ids) - 1)
        return guess(ids, states, budget)

    oracle.tree, oracle.wants_states = tree, True
    with Engine.load(llama_folder, 1, speculation=oracle, tree_size=9) as engine:
        scored = engine.stream(tokens(5))
        engine.logits(tokens(80))
        scored.close()
        assert together(engine, prompts, max_tokens=30)[-1].cached_tokens == 64
    found = sorted(seen.items(), key=lambda pair: len(pair[0]))[-6:]
    with Engine.load(llama_folder, 1, speculation=oracle, tree_size=2, prefix_cache=False) as cold:
        for ids, states in found:
            del seen[ids]
            cold.generate(ids, max_tokens=3)  # one prefill, and no guess accepted before
            assert np.array_equal(seen[ids], states) and len(np.unique(states, axis=0)) == len(ids)


def test_lookup_prefers_the_longest_match_and_follows_a_loop():
    def guesses(ids, nodes):
        return PromptLookup().begin(ids, None).propose(Budget(nodes, nodes, 0.0))

    tree = guesses([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3], 20)
    assert [node.token for node in tree if node.parent == ROOT] == [4, 7]
    assert [node[:2] for node in tree[:3]] == [(4, ROOT), (5, 0), (9, 1)]
    assert [node.token for node in guesses([5, 6, 5, 6, 5], 5)] == [6, 5, 6, 5, 6]
    assert guesses([1, 2, 3], 5) == guesses([1], 5) == []


@pytest.mark.parametrize("options", SAMPLING[::3])
def test_a_draft_model(llama_folder, built, options):
    prompts, options = [tokens(n) for n in (1, 300, 33, 33, 7)], options | {"max_tokens": 30}
    expected, rates = plainly(llama_folder, prompts, **options)[0], []
    for draft in (llama_folder, built(decoder(layers=1, seed=1))):
        with Engine.load(llama_folder, 2, speculation=draft, tree_size=8) as engine:
            answers = together(engine, prompts, **options)
            assert (answers, engine.speculation) == (expected, draft.name)
            rates.append([done.acceptance.tokens_per_verification for done in answers])
    assert max(rates[1]) < 1.5 < np.mean(rates[0])
    assert len(options) > 1 or min(rates[0]) >= 2  # its own first guess is always right


def test_an_answer_outgrows_its_draft_model(llama_folder, built, caplog):
    draft = built(decoder(storage="q4", accuracy_level=4), max_kv_cache_capacity=21)
    with Engine.load(llama_folder, 1, speculation=draft, tree_size=8) as engine:
        done = engine.generate(tokens(9), max_tokens=30)
    assert [done] == plainly(llama_folder, [tokens(9)], max_tokens=30)[0]
    assert done.acceptance.accepted and "holds only 21 tokens" in caplog.text


def test_a_draft_model_of_another_vocabulary_is_refused(llama_folder, built):
    with pytest.raises(InputError, match="has 10 tokens, and the model 200"):
        Engine.load(llama_folder, speculation=built(lookup(np.eye(10))))
    swapped = json.loads(json.dumps(tokenizer()).replace('"w1"', '"other"'))
    base, draft = (built(lookup(np.eye(200)), {"tokenizer": t}) for t in (tokenizer(), swapped))
    with pytest.raises(InputError, match="another tokenizer"):
        Engine.load(base, speculation=draft)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"speculation": "lokup"}, InputError, "lookup, eagle or the folder .* not 'lokup'"),
        ({"speculation": True}, InputError, "speculation must be"),
        ({"speculation": "eagle"}, InputError, "draft"),
        ({"tree_size": 8}, InputError, "has no EAGLE draft"),
        ({"speculation": "none", "tree_size": 8}, InputError, "speculation is off"),
        ({"speculation": "lookup", "tree_size": 1}, InputError, "from 2 to 64, not 1"),
        ({"speculation": "lookup", "tree_size": 61}, LimitError, "61, .* at most 60"),
        ({"provider": "cpu"}, InputError, "takes no provider"),
    ],
)
def test_refusals(llama_folder, options, error, message):
    with pytest.raises(error, match=message):
        Engine.load(llama_folder, **options)
