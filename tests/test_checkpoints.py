"""What a checkpoint says about its text reaches the engine: templates, end tokens, table sizes."""

import json

import pytest
from end_to_end import TEMPLATE, transformers_answer, user
from export_reference import edit_config, write_tiny

from modelkiln.contract import InputError
from modelkiln.engine import Engine, build
from modelkiln.export import export

pytestmark = pytest.mark.torch

CHAT = [user("w1 w2 w3")]


def load(checkpoint):
    bundle = export(checkpoint, checkpoint.with_name("bundle"))
    return Engine.load(build(bundle, checkpoint.with_name("engine")))


def add_to(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.fixture(scope="module")
def answer(chat_model):
    return transformers_answer(chat_model, CHAT, 8)


@pytest.mark.parametrize(
    "place", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]
)
def test_a_chat_template_in_any_place(own_model, answer, place):
    if place != "chat_template.jinja":
        (own_model / "chat_template.jinja").unlink()
        add_to(own_model / place, chat_template=TEMPLATE)
    with load(own_model) as engine:
        assert (engine.logits(CHAT) == engine.logits(answer[0])).all()
        assert engine.generate(CHAT, max_tokens=8).token_ids == answer[1]


def test_no_chat_template(own_model):
    (own_model / "chat_template.jinja").unlink()
    with load(own_model) as engine:
        with pytest.raises(InputError, match=r"no chat template.*--raw"):
            engine.generate(CHAT)
        done = engine.generate("w1 w2", max_tokens=8)
    assert (done.token_ids, done.text) == transformers_answer(own_model, "w1 w2", 8)[1:]


@pytest.mark.parametrize("sooner", ["config.json", "generation_config.json"])
def test_the_first_end_token_of_either_config_stops(own_model, answer, sooner):
    tokens = answer[1]
    assert len(set(tokens[:3])) == 3
    edit_config(own_model, eos_token_id=tokens[2])
    add_to(own_model / "generation_config.json", eos_token_id=tokens[2])
    add_to(own_model / sooner, eos_token_id=[tokens[2], tokens[1]])
    with load(own_model) as engine:
        done = engine.generate(CHAT, max_tokens=8)
    assert (done.token_ids, done.finish_reason) == (tokens[:2], "stop")


def test_more_rows_than_the_tokenizer_has_entries(own_model):
    write_tiny(own_model, vocab_size=1024, eos_token_id=None)
    _, tokens, text = transformers_answer(own_model, "w1 w2", 12)
    assert min(tokens) < 512 <= max(tokens)
    with load(own_model) as engine:
        done = engine.generate("w1 w2", max_tokens=12)
    assert (done.token_ids, done.text) == (tokens, text)


def test_fewer_rows_than_the_tokenizer_has_entries(own_model):
    write_tiny(own_model, vocab_size=300, eos_token_id=None)
    with load(own_model) as engine:
        done = engine.generate("w1 w299", max_tokens=8)
        with pytest.raises(InputError, match=r"token id 300.*0 to 299"):
            engine.generate("w1 w300")
    assert done.token_ids == transformers_answer(own_model, "w1 w299", 8)[1]
