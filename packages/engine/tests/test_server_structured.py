"""Schemas and tools through OpenAI's client, from a real process."""

import json
import typing
from functools import partial

import jsonschema
import openai
import pytest
from engine_chats import user
from pydantic import BaseModel
from served import chat_engine, chat_graph, serving
from served_api import HI, LIMITS, ask_chat, refusal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = chat_engine(tmp_path_factory.mktemp("structured"), chat_graph(layers=1), **LIMITS)
    with serving(folder, "--stream-interval", 0) as server:
        yield server


@pytest.fixture
def chat(server):
    return partial(ask_chat, server)


class Firing(BaseModel):
    glazed: bool
    cone: typing.Literal[4, 6, 10]


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's, on its own `parsed`
def test_a_schema_is_enforced(server, chat):
    fields = {"model": "tiny", "messages": user("Hi"), "n": 3, "seed": 0, "max_tokens": 300}
    found = server.strict.chat.completions.parse(**fields, response_format=Firing)
    assert [type(choice.message.parsed) for choice in found.choices] == [Firing] * 3
    with server.strict.chat.completions.stream(**fields, response_format=Firing) as stream:
        streamed = stream.get_final_completion()
    assert [c.message.parsed for c in streamed.choices] == [c.message.parsed for c in found.choices]
    chat(messages=[*user("Hi"), found.choices[0].message, *user("Again")])
    closing = {str(ord("}")): 100}
    anything = chat(response_format={"type": "json_object"}, logit_bias=closing, max_tokens=300)
    assert json.loads(anything.choices[0].message.content) == {}


def test_a_schema_that_proves_too_complex_is_the_clients_fault(chat):
    schema = {"type": "object", "properties": {f"p{at}": {"type": "null"} for at in range(700)}}
    wanted = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    error = refusal(chat, response_format=wanted)
    assert error.param == "response_format" and "Simplify" in error.message


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "cool"}}])
def test_a_required_or_named_tool_parses_whole_and_streamed(server, chat, choice):
    tools = [openai.pydantic_function_tool(Firing, name=name) for name in ("fire", "cool")]
    fields = {"model": "tiny", "messages": user("Hi"), "tools": tools, "tool_choice": choice}
    fields |= {"parallel_tool_calls": False, "seed": 2, "max_tokens": 300}
    answer = server.strict.chat.completions.create(**fields)
    whole, used = answer.choices[0], answer.usage.completion_tokens
    with server.strict.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    for found in (whole, streamed):
        (call,) = found.message.tool_calls
        assert found.finish_reason == "tool_calls" and not found.message.content
        assert call.function.name in (("fire", "cool") if choice == "required" else ("cool",))
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments
        jsonschema.validate(json.loads(call.function.arguments), Firing.model_json_schema())
        result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
        after = chat(messages=[*user("Hi"), found.message, result])
        assert after.usage.prompt_tokens > len(HI) + len(call.function.arguments) + len("Done")
    cut = server.strict.chat.completions.create(**fields | {"max_tokens": used - 20}).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    silent = chat(tools=tools, tool_choice="none").choices[0]
    assert silent.message.tool_calls is None and silent.message.content
