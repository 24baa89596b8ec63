"""Tools in each family's form: the prompt against transformers, and calls against jsonschema."""

import json

import jsonschema
import pytest
from engine_chats import CHATML, END, scripted, text_files, user

from modelkiln.contract import InputError
from modelkiln.engine.options import OptionError
from modelkiln.engine.text.chat import ChatTemplate
from modelkiln.engine.text.tokenizer import Tokenizer


def template(calls, preamble="{% if tools %}{{ tools | tojson }}{% endif %}"):
    shown = "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>"
    return preamble + CHATML.replace("<|im_end|>", shown)


def each_call(text, between=""):
    call = "{% for c in m.tool_calls %}{% set f = c.function %}" + text
    return call + "{% if not loop.last %}{{ " + repr(between) + " }}{% endif %}{% endfor %}"


CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 letters') }}{% endif %}"
TEMPLATES = {
    "hermes": template(each_call(f"<tool_call>\n{CALL}}}\n</tool_call>", "\n")),
    "llama": "<|start_header_id|>"
    + template(each_call(CALL.replace('"arguments', '"parameters') + "}")),
    "mistral": template(
        "[TOOL_CALLS][" + each_call(SHORT_ID + CALL + ', "id": "{{ c.id }}"}', ", ") + "]"
    ),
    "mistral 3": template(each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "granite": "Call with <|tool_call|>." + template(""),
    "no tools": CHATML,
    "unknown": template(each_call("<tool_call><function={{ f.name }}>{{ f.arguments.key }}")),
}
# How a model of each kind calls `fire` and then `stop`.
A, B = '{"cone": 6, "note": "}\\"{ 東"}', "{}"
FIRE, STOP = f'{{"name": "fire", "arguments": {A}}}', f'{{"name": "stop", "arguments": {B}}}'
TAGGED = f"<tool_call>\n{FIRE}\n</tool_call>\n<tool_call>{STOP}</tool_call>"
CALLS = dict.fromkeys(TEMPLATES, TAGGED) | {
    "llama": "<|python_tag|>" + FIRE.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{FIRE}, {STOP}]",
    "mistral 3": f"[TOOL_CALLS]fire[ARGS]{A}[TOOL_CALLS]stop[ARGS]{B}",
    "granite": f"<|tool_call|>[{FIRE}, {STOP}]",
}
SINGLE = ("llama", "no tools", "unknown")
PROPERTIES = {
    "cone": {"type": "integer", "maximum": 14},
    "note": {"type": "string", "maxLength": 6},
}
SCHEMAS = {
    "fire": {"type": "object", "properties": PROPERTIES, "required": ["cone"]},
    "stop": {"type": "object", "maxProperties": 0},
}
TOOLS = [
    {"type": "function", "function": {"name": "fire", "parameters": SCHEMAS["fire"]}},
    {"type": "function", "function": {"name": "stop", "description": "Turn the kiln off."}},
]
ASK = user("Fire it.")


def history(arguments, name="call_0123456789"):
    call = {"id": name, "type": "function", "function": {"name": "fire", "arguments": arguments}}
    return [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": "It is hot."},
    ]


def with_tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


def saved(folder, source):
    for stem, content in text_files(source).items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return Tokenizer(folder)


@pytest.fixture(params=TEMPLATES)
def family(request, chatter):
    chatter._tokenizer._tool_template = ChatTemplate(TEMPLATES[request.param], {})
    return request.param


def test_a_required_or_named_tool_always_parses(chatter, family):
    for seed in range(9):
        own = (
            {},
            {"parallel_tool_calls": False},
            {"tool_choice": TOOLS[0] | {"function": {"name": "fire"}}},
        )
        options = {"tool_choice": "required", "temperature": 9, "seed": seed} | own[seed % 3]
        done = chatter.generate(ASK, tools=TOOLS, **options)
        assert (done.text, done.finish_reason) == ("", "tool_calls")
        for call in done.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
        assert len(done.tool_calls) == 1 or (seed % 3 == 0 and done.tool_calls)
        assert seed % 3 != 2 or done.tool_calls[0].name == "fire"


def test_calls_come_piece_by_piece_after_any_text(chatter, family, monkeypatch):
    text = "" if family == "llama" else "Use a <tool or [TOOL é."
    options = scripted(monkeypatch, chatter, f"{text} \n{CALLS[family]}")
    with chatter.stream(ASK, tools=TOOLS, stop='"', **options) as stream:
        done = stream.completion(pieces := list(stream))
    expected = [(0, "fire", A), (1, "stop", B)][: 1 if family in SINGLE else 2]
    assert [(call.index, call.name, call.arguments) for call in done.tool_calls] == expected
    assert (done.text, done.finish_reason) == (text, "tool_calls")
    first, *rest = (part for piece in pieces for part in piece.tool_calls if part.index == 0)
    assert first.name == "fire" and len(first.id) == 9 and len(rest) > 5
    assert not any(part.id or part.name for part in rest)
    assert len({call.id for call in done.tool_calls}) == len(expected)


def test_a_call_that_is_cut_is_not_passed_off_as_whole(chatter, monkeypatch):
    chatter._tokenizer._tool_template = ChatTemplate(TEMPLATES["hermes"], {})
    options = scripted(monkeypatch, chatter, TAGGED) | {"tools": TOOLS, "tool_choice": "required"}
    with chatter.stream(ASK, **options) as stream:
        parts = [piece.tool_calls for piece in stream]
    first, second = (
        [at for at, each in enumerate(parts, 1) if each and each[0].index == index]
        for index in (0, 1)
    )
    for limit, expected in ((first[-2], []), (first[-1], [A]), (second[0], [A])):
        done = chatter.generate(ASK, **options | {"max_tokens": limit})
        assert [call.arguments for call in done.tool_calls] == expected
        assert (done.text, done.finish_reason) == ("", "length")


def test_text_and_json_answers_are_no_calls(chatter, family, monkeypatch):
    for text in ('{"name": "Ann"}', "It ends with <tool_c", " \n"):
        done = chatter.generate(ASK, tools=TOOLS, **scripted(monkeypatch, chatter, text))
        assert (done.text, done.tool_calls, done.finish_reason) == (text, (), "stop")
    both = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    text = '{"name": "fire", "about": "<tool_call> [TOOL_CALLS]"}'
    done = chatter.generate(ASK, **both, **scripted(monkeypatch, chatter, text))
    assert (done.text, done.tool_calls) == (text, ())
    done = chatter.generate(ASK, **both, **scripted(monkeypatch, chatter, CALLS[family]))
    assert (done.text, done.tool_calls[0].arguments) == ("", A)


def test_a_call_that_the_model_begins_is_held_to_its_form(chatter, monkeypatch):
    options = scripted(monkeypatch, chatter, "<tool_call>> nonsense")
    # Spelt in parts, so that one token can end the marker and go on wrongly.
    options["logit_bias"] = {chatter._tokenizer.token_id("<tool_call>"): -100}
    done = chatter.generate(ASK, tools=TOOLS[1:], parallel_tool_calls=False, **options)
    assert [(call.name, call.arguments) for call in done.tool_calls] == [("stop", "{}")]


def test_a_model_that_repeats_a_call_comes_to_an_end(chatter):
    chatter._tokenizer._tool_template = ChatTemplate(TEMPLATES["mistral 3"], {})
    done = chatter.generate(ASK, tools=TOOLS[1:], tool_choice="required", logit_bias={END: -100})
    assert (len(done.tool_calls), done.finish_reason) == (32, "tool_calls")


def test_free_text_is_what_plain_decoding_gives(any_chatter):
    options = {"temperature": 0.8, "seed": 4, "max_tokens": 12}
    done = any_chatter.generate(ASK, tools=TOOLS, **options)
    ids = any_chatter._tokenizer.encode_chat(ASK, TOOLS)
    assert done.token_ids == any_chatter.generate(ids, **options).token_ids
    without = any_chatter.generate(ASK, tools=TOOLS, tool_choice="none", **options)
    assert without == any_chatter.generate(ASK, **options)


@pytest.mark.torch
@pytest.mark.parametrize("family", ["hermes", "llama", "mistral", "mistral 3"])
def test_the_prompt_is_that_of_transformers(tmp_path, family):
    from transformers import AutoTokenizer

    named = {"default": CHATML, "tool_use": TEMPLATES[family]}
    ours = saved(tmp_path, [{"name": name, "template": text} for name, text in named.items()])
    messages = history(json.loads(A), "abcdefghi")
    messages[1]["content"] = ""
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert ours.encode_chat(history(A, "abcdefghi"), TOOLS) == expected


def test_nothing_is_dropped_from_a_chat(chatter, family):
    text = chatter._tokenizer.render_chat(history(A), TOOLS)
    assert all(part in text for part in ("Turn the kiln off.", "Fire it.", A, "It is hot."))
    assert "None" not in text and ("To call one" in text) == (family in ("no tools", "unknown"))
    assert family != "granite" or f"<|tool_call|>[{FIRE}]" in text


def test_a_template_that_insists_on_two_roles_in_turn(tmp_path):
    check = (
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
    )
    tokenizer = saved(tmp_path, CHATML.replace("%}", "%}" + check, 1))
    messages = [*history(A), history(A)[2], *user("And now?")]
    first, call, results, _ = tokenizer.render_chat(messages, TOOLS).split("<|im_end|>")
    assert "Turn the kiln off." in first and first.endswith("\n\nFire it.")
    assert call.endswith(f"<tool_call>\n{FIRE}\n</tool_call>")
    assert results.endswith("<tool_response>\nIt is hot.\n</tool_response>\n" * 2 + "And now?")
    assert FIRE in tokenizer.render_chat(messages)


def test_only_a_strict_tool_is_refused_for_a_keyword(chatter):
    schema = {"properties": {"a": {"type": "boolean", "not": {"const": 1}}}, "required": ["a"]}
    done = chatter.generate(
        ASK, tool_choice="required", parallel_tool_calls=False, **with_tool(parameters=schema)
    )
    assert done.tool_calls[0].arguments in ('{"a": true}', '{"a": false}')
    with pytest.raises(OptionError, match=r"parameters of 'f'.*not"):
        chatter.stream(ASK, **with_tool(parameters=schema, strict=True))


@pytest.mark.parametrize(
    ("options", "option", "reason"),
    [
        ({"tools": TOOLS[0]}, "tools", "must be a list"),
        ({"tools": TOOLS * 2}, "tools", "Two tools are called 'fire'"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        (with_tool(name='a"b'), "tools", "The name in"),
        (with_tool(params={}), "tools", "has 'params'"),
        (with_tool(parameters={"type": "string"}), "tools", '"object"'),
        (with_tool(parameters={"enum": []}), "tools", "Unsatisfiable"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "'any'"),
        ({"tools": TOOLS, "tool_choice": with_tool()["tools"][0]}, "tool_choice", "fire, stop"),
        ({"tools": TOOLS, "parallel_tool_calls": 0}, "parallel_tool_calls", "true or false"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos", "cannot go with"),
    ],
)
def test_wrong_tools_are_named(chatter, options, option, reason):
    with pytest.raises(OptionError, match=reason) as refusal:
        chatter.stream(ASK, **options)
    assert refusal.value.option == option


def test_wrong_prompts_for_tools(chatter):
    with pytest.raises(OptionError, match="need messages"):
        chatter.stream("Fire it.", tools=TOOLS)
    for arguments in ('{"cone": ', "[1]", {"cone": object()}):
        with pytest.raises(InputError, match="Call 0 of message 1 needs a JSON object"):
            chatter.stream(history(arguments), tools=TOOLS)
