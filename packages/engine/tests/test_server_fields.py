"""Each field of OpenAI's API is honoured, or refused by its name."""

import json
from functools import partial

import pytest
from engine_chats import user
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from served import COMPLETIONS, chat_engine, chat_graph, eventually, serving
from served_api import LIMITS, ask_chat, ask_text, refusal

pytestmark = COMPLETIONS


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = chat_engine(tmp_path_factory.mktemp("fields"), chat_graph(layers=1), **LIMITS)
    with serving(folder, "--debug") as server:
        yield server


@pytest.fixture
def chat(server):
    return partial(ask_chat, server)


@pytest.fixture
def complete(server):
    return partial(ask_text, server)


HONOURED = {
    *("model", "messages", "prompt", "stream", "stream_options", "n", "seed", "stop", "echo"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs"),
    *("top_logprobs", "max_tokens", "max_completion_tokens", "response_format", "tools"),
    *("tool_choice", "parallel_tool_calls"),
}
LABELS = {"user": "u-1", "safety_identifier": "s-1", "prompt_cache_key": "k-1"}
LABELS["metadata"] = {"run": "m-1"}
REFUSED = {
    "audio": {"format": "wav", "voice": "alloy"},
    "best_of": 2,
    "function_call": "auto",
    "functions": [{"name": "f"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "any"},
    "prediction": {"type": "content", "content": "Hi"},
    "prompt_cache_options": {"ttl": "30m"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "low",
    "service_tier": "flex",
    "store": True,
    "suffix": "end",
    "verbosity": "low",
    "web_search_options": {},
}


def test_every_field_that_the_client_has_is_honoured_or_refused_by_name(chat, complete):
    for call, params in [(chat, chat_params), (complete, text_params)]:
        names = params.CompletionCreateParamsStreaming.__annotations__.keys()
        assert len(names) > 15
        for name in names - HONOURED - LABELS.keys():  # a field of a newer client is refused too
            error = refusal(call, **{name: REFUSED.get(name, "any")})
            assert error.param.partition("[")[0] == name and name in error.body["message"]
        for name in names:
            assert refusal(call, **{name: [[1.5]]}).param.partition("[")[0] == name
        call(extra_body=dict.fromkeys(names - {"messages", "prompt", "max_tokens"}))


def test_the_empty_settings_that_front_ends_send_change_nothing(chat):
    sampled = {"temperature": 1, "seed": -1}
    empty = {"logit_bias": {}, "tools": [], "tool_choice": "auto", "top_k": -1, "stop": []}
    empty |= {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0}
    turns = [*user("Hi"), {"role": "assistant", "content": ""}, *user("Again")]
    kept = [turns[0], turns[1] | {"tool_calls": [], "function_call": None}, turns[2]]
    found = chat(messages=kept, **sampled, extra_body=empty)
    assert found.choices == chat(messages=turns, **sampled).choices


def test_labels_go_to_the_debug_log_and_harmless_values_pass(chat, server):
    usual = {"store": False, "modalities": ["text"], "service_tier": "auto", "verbosity": "medium"}
    found = chat(**LABELS, **usual, prompt_cache_retention="in_memory", stop=[])
    assert (found.metadata, found.service_tier) == ({"run": "m-1"}, "default")
    eventually(lambda: all(label in server.log() for label in ("u-1", "s-1", "k-1", "m-1")))


def part(**fields):
    return {"messages": user([fields])}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temprature": 1}, "temprature"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"seed": 2**70}, "seed"),
        ({"top_k": -2}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 5}, "max_tokens"),
        ({"max_tokens": None, "max_completion_tokens": 2**70}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"258": 1}}, "logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"stop": ""}, "stop[0]"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        (
            {"stream": True, "stream_options": {"include_obfuscation": True}},
            "stream_options.include_obfuscation",
        ),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"messages": []}, "messages"),
        ({"messages": user(None)}, "messages[0].content"),
        ({"messages": [{"role": "function", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{**user("Hi")[0], "tool_call_id": "1"}]}, "messages[0].tool_call_id"),
        (part(type="input_audio", input_audio={}), "messages[0].content[0].type"),
        (part(type="text"), "messages[0].content[0].text"),
        (part(type="image_url", image_url={"url": "data:image/png;base64,AAAA"}), "messages"),
    ],
)
def test_a_wrong_value_is_refused_by_name(chat, fields, param):
    assert refusal(chat, **fields).param == param


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"\\ud800": 1}'),
        *(b'{"prompt": "a", "top_p": NaN}', b'{"prompt": "a", "seed": 1' + b"0" * 5000 + b"}"),
        *(b'{"prompt": [999]}', b'{"prompt": [true]}', b'{"prompt": [{"role": "user"}]}'),
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_malformed_body_gets_a_400(server, body):
    status, _, answer = server.request("/v1/completions", body)
    assert status == 400 and json.loads(answer)["error"]["message"]
