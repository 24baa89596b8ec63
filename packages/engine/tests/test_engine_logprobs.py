"""Logprobs and logit_bias, against stock onnxruntime's logits and NumPy."""

import tracemalloc

import numpy as np
import pytest
from engine_chats import END, VOCABULARY, graph, together, tokenizer, user
from engine_graphs import decoder, tokens

from modelkiln.engine import Engine
from modelkiln.engine.driving import Driver
from modelkiln.engine.options import OptionError

GRAPH = graph()
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.7, "seed": 3}


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def assert_scored(found, ids, expected, count):
    assert [each.id for each in found] == ids
    for each, line in zip(found, expected, strict=True):
        assert each.logprob == pytest.approx(line[each.id], abs=2e-4)
        best = np.sort(line)[::-1][:count]
        np.testing.assert_allclose([other.logprob for other in each.top], best, atol=2e-4)
        np.testing.assert_allclose([line[other.id] for other in each.top], best, atol=2e-4)


def test_logprobs_are_the_models_own_and_change_no_answer(any_chatter):
    prompt = tokens(150, VOCABULARY)
    options = SAMPLED | {"max_tokens": 12, "ignore_eos": True}
    plain = any_chatter.generate(prompt, **options)  # which also fills the prefix cache
    done = any_chatter.generate(prompt, logprobs=3, prompt_logprobs=2, **options)
    assert done.token_ids == plain.token_ids and plain.logprobs is plain.prompt_logprobs is None
    expected = log_softmax(GRAPH.reference(prompt + done.token_ids))
    assert_scored(done.logprobs, done.token_ids, expected[149:-1], 3)
    assert_scored(done.prompt_logprobs[1:], prompt[1:], expected[:149], 2)
    first = done.prompt_logprobs[0]
    assert (first.id, first.logprob, first.top) == (prompt[0], None, ())


@pytest.mark.parametrize("length", [1, 70])
def test_a_prompt_is_scored_with_no_answer(any_chatter, length):
    prompt = tokens(length, VOCABULARY)
    done = any_chatter.generate(prompt, max_tokens=0, prompt_logprobs=0, logprobs=0)
    assert (done.text, done.token_ids, done.logprobs, done.finish_reason) == ("", [], [], "length")
    expected = log_softmax(GRAPH.reference(prompt))[:-1]
    assert_scored(done.prompt_logprobs[1:], prompt[1:], expected, 0)


def test_a_bias_is_added_before_the_choice(any_chatter):
    prompt = tokens(9, VOCABULARY)
    bias = np.random.default_rng(0).normal(0, 2, VOCABULARY).astype(np.float32)
    given = {str(token): float(value) for token, value in enumerate(bias)}
    options = {"max_tokens": 10, "ignore_eos": True}
    done = any_chatter.generate(prompt, logit_bias=given, logprobs=0, **options)
    logits = GRAPH.reference(prompt + done.token_ids)[8:-1]
    assert done.token_ids == (logits + bias).argmax(1).tolist() != logits.argmax(1).tolist()
    assert_scored(done.logprobs, done.token_ids, log_softmax(logits), 0)
    assert any_chatter.generate(prompt, logit_bias={END: 100}).token_ids == [END]
    nothing = any_chatter.generate(prompt, logit_bias={5: 0}, **options, **SAMPLED)
    assert nothing == any_chatter.generate(prompt, **options, **SAMPLED)


def test_each_answer_of_a_mixed_batch_is_its_solo_answer(any_chatter):
    own = [{}, {"prompt_logprobs": 1}, {"logit_bias": {9: 4}}, {"prompt_logprobs": 2}, {}]
    own.append({"logprobs": 2})
    requests = [
        (tokens(40 + 30 * place, VOCABULARY), SAMPLED | {"max_tokens": 15} | options)
        for place, options in enumerate(own)
    ]
    found = together(any_chatter, requests)
    for done, (prompt, options) in zip(found, requests, strict=True):
        alone = any_chatter.generate(prompt, **options)
        assert done.token_ids == alone.token_ids
        if not any_chatter.runner.startswith("onnxruntime"):
            assert done == alone
    if any_chatter.speculation:
        assert found[0].acceptance.accepted and not found[2].acceptance.drafted


def test_bytes_and_offsets_lead_back_to_the_text(chatter):
    text = "naïve 🦙<|im_end|> the 東京 kiln"
    driver = Driver(chatter)
    assert driver.text(driver.read(text)) == text
    scored = chatter.generate(text, max_tokens=0, prompt_logprobs=1).prompt_logprobs
    assert b"".join(each.bytes for each in scored) == text.encode()
    assert [each.offset for each in scored] == [at for at, _ in tokenizer().encode(text).offsets]
    assert {"<|im_end|>", "\ufffd"} <= {each.text for each in scored}

    done = chatter.generate(user("Hi"), max_tokens=150, ignore_eos=True, logprobs=0, **SAMPLED)
    shown = [each for each in done.logprobs if each.id > 5]
    assert b"".join(each.bytes for each in shown).decode(errors="replace") == done.text
    whole = [each for each in shown if "\ufffd" not in each.text]
    assert all(done.text.startswith(each.text, each.offset) for each in whole)
    assert 30 < len(whole) < len(shown)


def test_a_long_prompts_logits_are_never_held_at_once(built):
    vocabulary, length = 8192, 500
    with Engine.load(built(decoder(vocabulary=vocabulary, layers=1), max_input_len=500), 1) as one:
        one.generate([1, 2], max_tokens=0, prompt_logprobs=1)
        tracemalloc.start()
        try:
            one.generate(tokens(length), max_tokens=0, prompt_logprobs=1)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert 4 * vocabulary < peak < 4 * vocabulary * length / 4


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("logit_bias", {VOCABULARY: 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {"the": 1}),
        ("logit_bias", {True: 1}),
        ("logit_bias", {1: 101}),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", [1]),
        ("logprobs", 21),
        ("logprobs", True),
        ("prompt_logprobs", -1),
        ("max_tokens", 0),
        ("stop", ""),
    ],
)
def test_a_wrong_option_is_named(chatter, option, value):
    with pytest.raises(OptionError, match=option) as refusal:
        chatter.stream([1], **{option: value})
    assert refusal.value.option == option
