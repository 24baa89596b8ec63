"""JSON output of a model with random weights, checked by the jsonschema package."""

import gc
import itertools
import json
import re
import sys

import jsonschema
import pytest
from engine_chats import END, graph, scripted, sentencepiece, together, tokenizer, user
from typer.testing import CliRunner

from modelkiln.contract import LimitError, UnsupportedError
from modelkiln.contract.command import make_app
from modelkiln.engine import Engine
from modelkiln.engine.commands import generate
from modelkiln.engine.options import OptionError
from modelkiln.engine.structured import constraint, schemas

WORD = {"type": "string", "maxLength": 6}
POT = {
    "type": "object",
    "properties": {
        "name": WORD,
        "cone": {"type": "integer", "minimum": 1, "maximum": 14},
        "litres": {"type": "number"},
        "clay": {"enum": ["stoneware", "<|im_end|>", "東京"]},
        "glazes": {"type": "array", "items": {"$ref": "#/$defs/glaze"}, "maxItems": 2},
        "lid": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
    },
    "required": ["name", "cone", "litres", "clay", "glazes"],
    "$defs": {
        "glaze": {
            "properties": {"code": {"type": "string", "pattern": "^[A-F]{2}-[0-9]{25}$"}},
            "required": ["code"],
        }
    },
}
CHAIN = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
CHAIN["required"] = ["next"]
MERGED = {"allOf": [{"properties": {key: WORD}, "required": [key]} for key in "ab"], **CHAIN}
MERGED |= {"properties": {"a": WORD, "b": WORD}, "required": [], "additionalProperties": False}
ASK = user("Describe a pot.")


def form(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}


def nested(depth):
    return {"const": json.loads("[" * (depth - 1) + "]" * (depth - 1))}


def chain(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize("schema", [POT, CHAIN, MERGED])
def test_every_answer_fits_its_schema(any_chatter, schema):
    own = [{"temperature": 1.5, "seed": seed, "top_k": 40 * seed} for seed in range(3)]
    options = {"response_format": form(schema), "max_tokens": 400}
    for done in together(any_chatter, [(ASK, options | each) for each in own]):
        assert done.finish_reason == "stop" and done.token_ids[-1] == END not in done.token_ids[:-1]
        jsonschema.validate(json.loads(done.text), schema)


def test_a_tokenizer_that_puts_spaces_before_words(built):
    config = {"eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}
    folder = built(
        graph(), {"tokenizer": json.loads(sentencepiece().to_str()), "tokenizer_config": config}
    )
    schema = POT | {"required": [*POT["required"], "the end"], "additionalProperties": False}
    schema["properties"] = POT["properties"] | {"the end": {"const": "at the end"}}
    with Engine.load(folder, 1) as engine:
        done = engine.generate(ASK, response_format=form(schema), temperature=1.0, seed=0)
    jsonschema.validate(json.loads(done.text), schema)
    assert sentencepiece().token_to_id("▁end") in done.token_ids


def test_forced_tokens_share_a_step_and_change_no_answer(any_chatter):
    options = {"response_format": form(POT), "temperature": 1.0, "seed": 1, "presence_penalty": 1}
    steps = []
    any_chatter._scheduler.observe = lambda *_: steps.append(None)
    done = any_chatter.generate(ASK, **options)
    assert len(steps) < len(done.token_ids) - 20
    scored = any_chatter.generate(ASK, logprobs=1, **options)
    assert scored.token_ids == done.token_ids == [each.id for each in scored.logprobs]
    cut = any_chatter.generate(ASK, max_tokens=3, **options)
    assert (cut.token_ids, cut.finish_reason) == (done.token_ids[:3], "length")

    plain = {"temperature": 1.0, "seed": 2, "max_tokens": 30}
    alone = any_chatter.generate(ASK, **plain)
    assert together(any_chatter, [(ASK, options), (ASK, plain)]) == [done, alone]


@pytest.mark.parametrize(
    ("wish", "expected"),
    [
        ('{"a": [1, {"b": "🦙\\n"}], "c": -0.5e-7}', None),
        ('{"digits": "' + "7" * 60 + '"}', None),
        ('{"a": "\\"", "b": ' + "7" * 60 + "}", r'\{"a": "\\"", "b": 7{20}\b.*'),
        ('{"a": 0.' + "1" * 60 + "}", r'\{"a": 0\.1{20}(?!\d).*'),
        ('{"a": 1e999}', r'\{"a": 1e99(?!\d).*'),
        ("{" + " " * 60, r"\{[^ ].*"),
        ("[1]", r"\{.*"),
    ],
)
def test_an_object_is_free_but_for_whitespace_and_long_numbers(
    chatter, monkeypatch, wish, expected
):
    options = scripted(monkeypatch, chatter, wish) | {"max_tokens": 90}
    text = chatter.generate(ASK, response_format={"type": "json_object"}, **options).text
    assert re.fullmatch(expected or re.escape(wish), text, re.DOTALL)


def test_a_number_is_as_long_as_its_schema_needs(chatter):
    schema = {"type": "string", "pattern": "^[0-9]{30}$"}
    sevens = {"logit_bias": {tokenizer().token_to_id("7"): 100}}
    assert chatter.generate(ASK, response_format=form(schema), **sevens).text == f'"{"7" * 30}"'
    assert (
        chatter.generate(ASK, response_format=form({"type": "integer"}), **sevens).text == "7" * 20
    )


def test_a_slow_schema_fails_alone(chatter, monkeypatch):
    options = scripted(monkeypatch, chatter, '"' + "x" * 70) | {"max_tokens": 60}
    options["response_format"] = form({"type": "string"})
    monkeypatch.setattr(constraint, "thread_time", itertools.count(step=0.04).__next__)
    assert chatter.generate(ASK, **options).finish_reason == "length"
    monkeypatch.setattr(constraint, "thread_time", itertools.count(step=0.25).__next__)
    slow, plain = chatter.stream(ASK, **options), chatter.stream(ASK, max_tokens=9, ignore_eos=True)
    with pytest.raises(LimitError, match="over 50 ms a token"):
        list(itertools.islice(slow, 6))
    assert len(list(plain)) == 9


def test_a_garbage_collection_is_not_charged_to_the_schema(chatter, monkeypatch):
    look_ahead, pauses = constraint.Constraint._look_ahead, []

    def interrupted_once(self):
        if not pauses:
            gc.collect()
            pauses.append(2 * constraint.MAX_SECONDS)
        look_ahead(self)

    monkeypatch.setattr(constraint.Constraint, "_look_ahead", interrupted_once)
    monkeypatch.setattr(constraint, "thread_time", lambda: sum(pauses))
    done = chatter.generate(ASK, response_format=form({"type": "boolean"}))
    assert pauses and done.text in ("true", "false")


def test_keys_are_made_up_only_where_the_schema_says_so(chatter, monkeypatch):
    wish, schema = '{"a": "x", "b": 1}', {"properties": {"a": WORD}}
    options = scripted(monkeypatch, chatter, wish)
    assert chatter.generate(ASK, response_format=form(schema), **options).text == '{"a": "x"}'
    opened = form(schema | {"additionalProperties": True})
    assert chatter.generate(ASK, response_format=opened, **options).text == wish


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (form({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (form({"type": "string", "format": "colour"}), "format: colour"),
        (form({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf.*two of them"),
        (form({"type": "integer", "minimum": 3, "maximum": 2}), "Unsatisfiable.*minimum"),
        (form(CHAIN | {"properties": {"next": {"$ref": "#"}}}), "unsatisfiable"),
        (form({"$ref": "#/$defs/absent"}), "absent"),
        (form({"$ref": "other.json"}), "nothing is fetched"),
        (form({"x-guidance": {"lenient": True}}), "x-guidance"),
        (form({"const": float("nan")}), "not JSON"),
        (form({"const": "\udc80"}), "not JSON"),
        (form(nested(65)), "limit of 64"),
        (form({"description": "x" * schemas.MAX_BYTES}), "limit of 262,144"),
        (form({"required": list(map(str, range(25000)))}), "25,002 values.*6,000"),
        (form(chain(4000)), "limit of 6,000"),
        (form(chain(171)), "514 levels.*512"),
        (form({"type": "object "}), "type: 'object '"),
        (form(None), "must be a JSON object"),
        ({"type": "json_schema", "schema": {}}, "has 'schema'"),
        ({"type": "yaml"}, "yaml"),
        ("json", "must be"),
    ],
)
def test_a_schema_is_refused_before_decoding(chatter, value, reason):
    with pytest.raises(OptionError, match=reason) as refusal:
        chatter.stream(ASK, response_format=value)
    assert refusal.value.option == "response_format" and "response_format" in str(refusal.value)
    assert chatter._scheduler.idle


def test_what_goes_with_a_format(chatter, llama, monkeypatch):
    assert chatter.generate(ASK, response_format=form(nested(64))).text == "[" * 63 + "]" * 63
    assert chatter.generate(ASK, response_format=form(chain(170))).text == "null"
    text = chatter.generate(ASK, response_format={"type": "text"}, max_tokens=5, stop="!")
    assert text == chatter.generate(ASK, max_tokens=5, stop="!")
    for option, value in (("stop", "}"), ("ignore_eos", True)):
        with pytest.raises(OptionError, match=option):
            chatter.stream(ASK, response_format=form(POT), **{option: value})
    with pytest.raises(OptionError, match=r"no tokenizer\.json"):
        llama.stream([1], response_format=form(POT))
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(UnsupportedError, match="pip install llguidance"):
        chatter.stream(ASK, response_format=form({"const": "not seen before"}))


def test_from_the_command_line_and_a_file(chatter_folders, tmp_path):
    def run(*arguments, engine=chatter_folders["native"]):
        arguments = [engine, *arguments, "--threads", 1, "--temperature", 1, "--seed", 0]
        app = make_app("", {"generate": generate})
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    (schema := tmp_path / "pot.json").write_text(json.dumps(POT))
    jsonschema.validate(json.loads(run("Hi", "--json-schema", schema).stdout), POT)
    assert run("Hi", "--json-object", "--max-tokens", 2).stdout.startswith("{")
    refused = run("Hi", "--json-schema", '{"not": {}}', engine=tmp_path / "absent")
    assert refused.exit_code == 2 and 'keys: ["not"]' in refused.output

    requests = [{"messages": ASK}, {"messages": ASK, "response_format": form({"const": 2})}]
    (asked := tmp_path / "in.json").write_text(json.dumps({"requests": requests}))
    files = ("--input-file", asked, "--output-file", tmp_path / "out.json")
    run(*files, "--json-schema", '{"const": 1}')
    responses = json.loads(files[3].read_text())["responses"]
    assert [each["output_text"] for each in responses] == ["1", "2"]
    requests[1]["response_format"] = form({"enum": []})
    asked.write_text(json.dumps({"requests": requests}))
    assert "request 1: The schema of response_format" in " ".join(run(*files).output.split())
