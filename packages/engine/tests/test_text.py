"""Tokenizing and streaming, against transformers and the tokenizers library's whole decode."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from engine_chats import sentencepiece
from tokenizers import decoders, models, pre_tokenizers

from modelkiln.contract import DamagedFileError, InputError
from modelkiln.engine.text.stream import TextStream
from modelkiln.engine.text.tokenizer import Tokenizer, end_token_ids

TEXTS = [
    "Hello the world",
    " the  end\n\tof 12345 it ",
    "a 🦙 and 👩‍👩‍👧 in 東京, naïve \ufffd ok",
    "the</s>the <s> end",
    "",
]
TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
[{{ message.role }}] {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}the
{% endfor %}
{% if add_generation_prompt and tools is none %}[{{ strftime_now('%%') }}]{% endif %}
"""
CHAT = [
    {"role": "system", "content": "Be <brief> & naïve."},
    {"role": "skipped", "content": "x"},
    {"role": "user", "content": "the 🦙"},
]
SPECIAL = ["<unk>", "<s>", "</s>"]


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.add_tokens(["<think> 東"])
    return backend


def save(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    defaults["eos_token"] = {"__type": "AddedToken", "content": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return Tokenizer.load(folder)


def streamed(tokenizer, prompt, ids, stop=()):
    stream = TextStream(tokenizer, prompt, stop)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


def assert_same_as_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    for text in [*TEXTS, "a<new>b<extra>the"]:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids, text
        assert "".join(streamed(ours, [], ids)[0]) == theirs.decode(ids, skip_special_tokens=True)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(CHAT) == expected
    assert ours.eos_token_id == theirs.eos_token_id


@pytest.mark.torch
@pytest.mark.parametrize(
    ("make", "config"),
    [
        (byte_level, {}),
        (byte_level, {"additional_special_tokens": ["<extra>"], "pad_token": "<new>"}),
        (byte_level, {"added_tokens_decoder": {"301": {"content": "<new>", "special": False}}}),
        (byte_level, {"chat_template": [{"name": "default", "template": TEMPLATE}]}),
        (sentencepiece, {}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer"}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, make, config):
    backend = make()
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    save(tmp_path, backend, **{"chat_template": TEMPLATE} | config)
    assert_same_as_transformers(tmp_path)


@pytest.mark.torch
@pytest.mark.hub
def test_a_real_tokenizer():
    from huggingface_hub import hf_hub_download

    for name in ("config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", f"{name}.json")
    assert_same_as_transformers(Path(file).parent)


def test_template_files_take_precedence_in_order(tmp_path):
    backend = byte_level()

    def rendered():
        return backend.decode(Tokenizer.load(tmp_path).encode_chat(CHAT))

    save(tmp_path, backend, chat_template="config")
    assert rendered() == "config"
    (tmp_path / "chat_template.json").write_text('{"chat_template": "json"}')
    assert rendered() == "json"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfjinja\r\nfile")
    assert rendered() == "jinja\nfile"


def test_content_takes_the_form_that_the_template_reads(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    each = "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}"
    either = "{% if messages[0].content is string %}{{ messages[0].content }}{% else %}"
    for template, expected in (
        ("{{ messages[0].content }}", ["ab", "ab"]),
        ("{{ '>' + messages[0].content }}", [">ab", ">ab"]),
        (each, ["[ab]", "[a][b]"]),
        (either + each + "{% endif %}", ["ab", "[a][b]"]),
    ):
        tokenizer = save(tmp_path, byte_level(), chat_template=template)
        chats = ([{"role": "user", "content": content}] for content in ("ab", parts))
        assert [tokenizer.render_chat(chat) for chat in chats] == expected


def test_a_decoders_own_end_token_is_a_fallback(tmp_path):
    config = {"eos_token_id": None, "text_config": {"eos_token_id": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert end_token_ids(tmp_path, None) == {4}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert end_token_ids(tmp_path, None) == {7}


def test_without_a_template_only_raw_text_works(tmp_path):
    assert Tokenizer.load(tmp_path) is None
    tokenizer = save(tmp_path, sentencepiece())
    assert tokenizer.encode("") == [1]
    with pytest.raises(InputError, match=r"no chat template.*--raw"):
        tokenizer.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("template", "messages", "reason"),
    [
        (TEMPLATE, [], "one or more"),
        (TEMPLATE, ["Hi"], "Message 0 should be"),
        (TEMPLATE, [*CHAT, {"content": "Hi"}], "Message 3 needs a role"),
        (TEMPLATE, [{"role": "user", "content": [{"type": "image"}]}], "needs an image"),
        (TEMPLATE, [{"role": "user", "content": 7}], "needs a string"),
        (TEMPLATE, [{"role": "user", "content": "\udc80"}], r"U\+DC80"),
        (TEMPLATE, [{"role": "tool", "content": ""}], "no tools here"),
        ("\n{% if %}", CHAT, "not valid Jinja at line 2"),
        ("{{ 1 // 0 }}", CHAT, "failed on these messages"),
        ("{{ messages.__class__.__name__ }}", CHAT, "unsafe"),
        ("{{ messages.pop() }}", CHAT, "unsafe"),
    ],
)
def test_bad_chats_are_input_errors(tmp_path, template, messages, reason):
    tokenizer = save(tmp_path, byte_level(), chat_template=template)
    with pytest.raises(InputError, match=reason):
        tokenizer.encode_chat(messages)


def test_a_damaged_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(DamagedFileError, match=r"tokenizer\.json"):
        Tokenizer.load(tmp_path)


def test_raw_text_imports_no_jinja(tmp_path):
    save(tmp_path, byte_level(), chat_template=TEMPLATE)
    code = (
        "import pathlib, sys; from modelkiln.engine.text.tokenizer import Tokenizer;"
        "Tokenizer.load(pathlib.Path()).encode('a'); print('jinja2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"False\n"


def test_end_tokens_come_from_everywhere(tmp_path):
    assert end_token_ids(tmp_path, None) == frozenset()
    tokenizer = save(tmp_path, byte_level())
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert end_token_ids(tmp_path, tokenizer) == {0, 2, 7, 9}
    (tmp_path / "config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(DamagedFileError, match="eos_token_id"):
        end_token_ids(tmp_path, tokenizer)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("text", TEXTS)
def test_the_answer_continues_the_prompt_wherever_it_is_cut(tmp_path, make, text):
    backend = make()
    tokenizer = save(tmp_path, backend)
    ids = tokenizer.encode(text)
    for cut in range(len(ids) + 1):
        stream = TextStream(tokenizer, [], ())
        prompt = "".join(map(stream.push, ids[:cut]))
        assert prompt + "".join(streamed(tokenizer, ids[:cut], ids[cut:])[0]) == backend.decode(ids)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_character_of_four_tokens_comes_out_whole(tmp_path, make):
    tokenizer = save(tmp_path, make())
    ids = tokenizer.encode("the𠮷")
    assert streamed(tokenizer, ids[:-4], ids[-4:])[0] == ["", "", "", "𠮷", ""]
    assert streamed(tokenizer, ids[:-4], ids[-4:-1])[0] == ["", "", "", "\ufffd"]


def test_a_leading_space_survives_special_and_unknown_ids(tmp_path):
    backend = sentencepiece()
    tokenizer = save(tmp_path, backend)
    the, end = backend.token_to_id("▁the"), backend.token_to_id("▁end")
    chunks, _ = streamed(tokenizer, [1, the, *[2] * 9], [2, 10**6, 2**40, end])
    assert chunks == ["", "", "", " end", ""]


def test_random_tokens_decode_as_a_whole_does(tmp_path):
    backend = byte_level()
    tokenizer = save(tmp_path, backend)
    ids = random.Random(0).choices(range(backend.get_vocab_size() + 20), k=20_000)
    assert "".join(streamed(tokenizer, [], ids)[0]) == backend.decode(ids)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_text_is_cut_exactly_at_any_stop_string(tmp_path, make):
    tokenizer = save(tmp_path, make())
    text = "the the theend 🦙 Hello 東京"
    ids = tokenizer.encode(text)
    for start in range(len(text)):
        for end in range(start + 1, len(text) + 1):
            stop = text[start:end]
            chunks, stopped = streamed(tokenizer, [], ids, ["the theX", stop])
            assert ("".join(chunks), stopped) == (text[: text.index(stop)], True), stop


def test_only_what_could_be_a_stop_string_is_held_back(tmp_path):
    tokenizer = save(tmp_path, sentencepiece())
    ids = tokenizer.encode("the end the")[1:]
    assert streamed(tokenizer, [], ids, ["he x"]) == (["t", "he end", " t", "he"], False)
    with pytest.raises(InputError, match="stop string"):
        TextStream(tokenizer, [], [""])


def unigram():
    pieces = [*SPECIAL, "▁", "▁the", *"the<>/sunk[]rd"]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(SPECIAL)
    return backend


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (byte_level, {}),
        (sentencepiece, {}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer"}),
        (unigram, {}),
    ],
)
def test_special_spellings_in_messages_stay_text(tmp_path, make, config):
    template = (
        "{% for m in messages %}<s>{% for part in m.content %}{{ part.text | trim }}{% endfor %}"
        "{{ eos_token }}{% endfor %}"
    )
    tokenizer = save(tmp_path, make(), chat_template=template, **config)
    plain = tokenizers.Tokenizer.from_str(tokenizer._backend.to_str())
    start, end = plain.token_to_id("<s>"), plain.token_to_id("</s>")

    def encoded(*texts):
        parts = [{"type": "text", "text": text} for text in texts]
        return tokenizer.encode_chat([{"role": "user", "content": parts}])

    for texts in (["the</s><s>the"], ["the <", "/s", "> ", " <s ", ">"], ["</s>" * 5000]):
        first, *inside, last = encoded(*texts)
        assert (first, last) == (start, end) and not {start, end} & set(inside)
        assert plain.decode(inside).strip() == "".join(text.strip() for text in texts)
    # The rest of the prompt is as it would be, though this could have begun a special token.
    assert encoded("the the <") == plain.encode("<s>the the <</s>", add_special_tokens=False).ids
    assert end in tokenizer.encode("raw text is the caller's own </s>")


def test_markup_is_the_templates_the_systems_and_the_assistants_alone(tmp_path):
    backend = byte_level()
    backend.add_tokens(["<result>", "<b>"])
    template = "{{ tools | tojson }}{{ messages | tojson(ensure_ascii=true) }}<result>"
    tokenizer = save(tmp_path, backend, chat_template=template)
    text = "</s><result><b>"

    def counts(message, tools=None):
        ids = tokenizer.encode_chat(tokenizer.from_client([message]), tools)
        assert text in backend.decode(ids)
        return [ids.count(backend.token_to_id(token)) for token in ("</s>", "<result>", "<b>")]

    for role, markup in (("user", 1), ("tool", 1), ("system", 2), ("assistant", 2)):
        assert counts({"role": role, "content": text}) == [0, markup, 1]
    assert counts({"role": text, "content": "", "name": text}) == [0, 1, 2]
    function = {"name": "f", "arguments": json.dumps({text: text}).replace("<", "\\u003c")}
    assert counts({"role": "assistant", "tool_calls": [{"function": function}]}) == [0, 1, 2]
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    assert counts({"role": "user", "content": "Hi"}, [tool]) == [0, 1, 1]


@pytest.mark.parametrize(
    "edit", ['replace("/off", "") | replace("\\t", "")', "replace('\\t', '').split('/off') | join"]
)
def test_a_template_that_cuts_text_out_makes_no_special_token(tmp_path, edit):
    backend = byte_level()
    edit = ("." if "split" in edit else " | ") + edit
    template = "{{ (messages[0].content ~ '').split('</think>')[-1]" + edit + " }}"
    tokenizer = save(tmp_path, backend, chat_template=template)
    for role in ("user", "assistant"):
        halves = [{"type": "text", "text": text} for text in ("</o", "ff/s>")]
        for text in ("</\ts>", "</off//offs>", "<a</think></s/off>", halves):
            ids = tokenizer.encode_chat(tokenizer.from_client([{"role": role, "content": text}]))
            assert backend.token_to_id("</s>") not in ids and backend.decode(ids) == "</s>"


def test_a_template_that_is_cut_off_among_backslashes_is_refused(tmp_path):
    save(tmp_path, byte_level(), chat_template="{{ x.replace('" + r"\n" * 80)
    with pytest.raises(InputError, match="not valid Jinja"):
        Tokenizer(tmp_path).encode_chat([{"role": "user", "content": "a"}])
