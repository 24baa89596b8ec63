"""Prompts, endings and options, on models whose logits are looked up in a table."""

import json

import numpy as np
import pytest
import tokenizers
from engine_graphs import lookup, tokens

from modelkiln.contract import InputError, LimitError
from modelkiln.engine import Completion, Engine

# Each is followed by the next, and the last by the first. The emoji's bytes are split in two.
WORDS = ["Hi", " the", " cat", " sat", " ðŁ", "¦Ļ", " END", "ING", "<eos>", " again"]
TEXT, EOS = " the cat sat 🦙 ENDING", 8
LOGITS = np.array([2.0, 1.5, 1.0, 0.5, 0.0, -0.5, -1.0, -3.0])
DRAWS = 4000


def words():
    spelled = {word.replace(" ", "Ġ"): index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(spelled, "Hi"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>"])
    return json.loads(backend.to_str())


@pytest.fixture
def counter(built):
    """Loads a model that counts round `size` tokens."""

    def load(size=10, **files):
        graph = lookup(np.roll(np.eye(size), 1, axis=1))
        return Engine.load(built(graph, files, max_input_len=20, max_kv_cache_capacity=30), 1)

    return load


@pytest.fixture
def talker(counter):
    template = "{% for m in messages %}{{ m.content }}{% endfor %} cat"
    config = {"eos_token": "<eos>", "chat_template": template}
    return counter(tokenizer=words(), tokenizer_config=config)


@pytest.fixture
def die(built):
    """A model whose logits are always LOGITS."""
    return Engine.load(built(lookup(np.tile(LOGITS, (8, 1)))), 1)


def test_text_ids_and_messages_are_prompts(talker):
    expected = Completion(TEXT.removeprefix(" the cat"), [3, 4, 5, 6, 7, EOS], "stop", 3)
    chat = [{"role": "user", "content": "Hi the"}]
    for prompt in ("Hi the cat", chat, [0, 1, 2], (0, 1, 2), np.arange(3), iter(range(3))):
        assert talker.generate(prompt) == expected
    assert talker.logits("Hi the").argmax(axis=1).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        ({}, TEXT, 8, "stop"),
        ({"stop": []}, TEXT, 8, "stop"),
        ({"max_tokens": 1}, " the", 1, "length"),
        ({"max_tokens": 4}, " the cat sat \ufffd", 4, "length"),
        ({"max_tokens": 8}, TEXT, 8, "stop"),
        ({"max_tokens": 9, "ignore_eos": True}, TEXT + " again", 9, "length"),
        ({"stop": " the"}, "", 1, "stop"),
        ({"stop": "ca"}, " the ", 2, "stop"),
        ({"stop": "at s"}, " the c", 3, "stop"),
        ({"stop": "at s", "max_tokens": 3}, " the c", 3, "stop"),
        ({"stop": "at s", "max_tokens": 2}, " the cat", 2, "length"),
        ({"stop": "🦙"}, " the cat sat ", 5, "stop"),
        ({"stop": ("ING", "NDI", "dog")}, " the cat sat 🦙 E", 7, "stop"),
        ({"stop": "INGOT"}, TEXT, 8, "stop"),
        ({"stop": "Hi"}, TEXT, 8, "stop"),  # in the prompt only
    ],
)
def test_where_an_answer_ends_streamed_or_not(talker, options, text, count, reason):
    ids = list(range(1, count + 1))
    assert talker.generate("Hi", **options) == Completion(text, ids, reason, 1)
    pieces = list(talker.stream("Hi", **options))
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.token_ids for piece in pieces] == [[token] for token in ids]
    assert [piece.finish_reason for piece in pieces] == [None] * (count - 1) + [reason]


def test_any_end_token_of_either_config_stops(counter):
    engine = counter(config={"eos_token_id": 2}, generation_config={"eos_token_id": [5, 9]})
    answers = [engine.generate([start]) for start in (0, 2, 5)]
    assert [answer.token_ids for answer in answers] == [[1, 2], [3, 4, 5], [6, 7, 8, 9]]
    assert {answer.finish_reason for answer in answers} == {"stop"}


def test_an_ordinary_word_as_the_end_token_is_not_shown(counter):
    assert counter(tokenizer=words(), config={"eos_token_id": 3}).generate("Hi").text == " the cat"


def test_more_embedding_rows_than_words(counter):
    answer = counter(12, tokenizer=words()).generate(" again", max_tokens=4)
    assert (answer.token_ids, answer.text) == ([10, 11, 0, 1], "Hi the")


def test_fewer_embedding_rows_than_words(counter):
    with pytest.raises(InputError, match=r"token id 9.* 0 to 3"):
        counter(4, tokenizer=words()).generate("Hi again")


def test_an_engine_with_no_tokenizer_takes_only_ids(counter):
    engine = counter()
    assert engine.generate([0], max_tokens=2) == Completion("", [1, 2], "length", 1)
    for prompt in ("Hi", [{"role": "user", "content": "Hi"}]):
        with pytest.raises(InputError, match=r"no tokenizer\.json"):
            engine.generate(prompt)
    with pytest.raises(InputError, match="stop strings"):
        engine.stream([0], stop="x")


@pytest.mark.parametrize(
    ("prompt", "kind", "message"),
    [
        ("", InputError, "0 tokens.* 1 to 20"),
        ([], InputError, "0 tokens.* 1 to 20"),
        ([0] * 21, LimitError, "21 tokens.* at most 20"),
        (" cat" * 25, LimitError, "25 tokens.* at most 20"),
        *(([0, n], InputError, f"token id {n}.* 0 to 9") for n in (10, -1, 2**32, 2**70)),
        *(
            (wrong, InputError, "A prompt is a string")
            for wrong in (None, 3, [1.0], ["Hi"], [[1]], np.ones((1, 2), int), {"role": "user"})
        ),
        (b"\1", InputError, "type bytes"),
        (bytearray(b"\1"), InputError, "type bytearray"),
        ({1, 2}, InputError, "type set"),
    ],
)
def test_wrong_prompts_are_refused_at_the_call(talker, prompt, kind, message):
    for call in (talker.generate, talker.stream, talker.logits):
        with pytest.raises(kind, match=message):
            call(prompt)
    assert talker.generate("Hi").text == TEXT


@pytest.mark.parametrize("max_tokens", [None, 112, 113, 2**63 - 1, np.int64(2**63 - 1)])
def test_an_answer_that_fills_the_cache(llama, max_tokens):
    answer = llama.generate(tokens(400), max_tokens=max_tokens)
    assert (answer.prompt_tokens, len(answer.token_ids)) == (400, 112)
    assert answer.finish_reason == "length"


def test_a_prompt_that_fills_the_cache(built):
    with Engine.load(built(lookup(np.eye(4)), max_kv_cache_capacity=8)) as engine:
        assert engine.generate([3] * 7).token_ids == [3]
        assert engine.logits([3] * 8).shape == (8, 4)
        with pytest.raises(LimitError, match=r"8 tokens.* no room .* cache of 8"):
            engine.generate([3] * 8)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.0}, 8),
        ({"temperature": 2.5, "top_k": 1000}, 8),
        ({"temperature": 0.5, "top_k": 3}, 3),
        ({"temperature": 1.0, "top_p": 0.8}, 4),  # the first three hold 0.799
        ({"temperature": 1.0, "top_p": 0.0}, 1),
        ({"temperature": 1.0, "min_p": 0.1}, 5),
        ({"temperature": 2.0, "min_p": 0.5}, 3),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.8}, 2),  # of three, two hold 0.814
        ({"top_k": 5, "top_p": 0.9}, 1),
    ],
)
def test_sampling_draws_from_the_stated_distribution(die, options, kept):
    drawn = die.generate([0], max_tokens=DRAWS, seed=1, **options).token_ids
    weights = np.exp(LOGITS[:kept] / options.get("temperature", 1))
    share = weights / weights.sum()
    assert set(drawn) == set(range(kept))
    spread = np.sqrt(DRAWS * share * (1 - share))
    assert np.all(np.abs(np.bincount(drawn) - DRAWS * share) <= 4 * spread)


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"),
    [(1.7, 0, 0), (1, 1.2, 0), (1, 0, 0.37), (1.2, 0.33, 0.41), (0.6, -0.2, 0.13)],
)
def test_penalties_match_numpy(die, repetition, presence, frequency):
    prompt, expected = [0, 5, 0], []
    for _ in range(40):
        seen, counts = np.isin(range(8), prompt + expected), np.bincount(expected, minlength=8)
        scaled = np.where(LOGITS < 0, LOGITS * repetition, LOGITS / repetition)
        logits = np.where(seen, scaled, LOGITS) - presence * (counts > 0) - frequency * counts
        expected.append(int(logits.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "max_tokens": 40}
    assert die.generate(prompt, repetition_penalty=repetition, **options).token_ids == expected
    assert set(expected) != {0}


def test_seeds(die):
    def draw(seed):
        return tuple(die.generate([0], max_tokens=80, temperature=1, seed=seed).token_ids)

    assert draw(0) == draw(0) == draw(np.int32(0))
    seeds = [0, 1, 2**32, 2**64 - 1, -(2**63), None, None]
    assert len(set(map(draw, seeds))) == len(seeds)


WRONG = {
    "max_tokens": [0, -1, 1.5, "3", True],
    "temperature": [-0.1, float("nan"), float("inf"), "1", None],
    "top_k": [-1, 2**31, 2.0],
    "top_p": [-0.1, 1.1],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, -1, 1e39],
    "presence_penalty": [float("nan"), 1e39],
    "frequency_penalty": [-float("inf")],
    "seed": [1.0, "1", 2**64],
    "stop": ["", ["a", ""], [1], 3, b"a", b""],
    "ignore_eos": ["no", None, 1],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n in WRONG for v in WRONG[n]])
def test_wrong_options_are_refused_by_name(talker, name, value):
    for call in (talker.generate, talker.stream):
        with pytest.raises(InputError, match=name):
            call("Hi", **{name: value})


@pytest.mark.parametrize("name", ["n", "top_logprobs", "max_new_tokens"])
def test_unknown_options_are_refused_by_name(talker, name):
    with pytest.raises(TypeError, match=f"'{name}'"):
        talker.generate("Hi", **{name: 2})
