"""Requests to the server of served.py, through OpenAI's client."""

import openai
import pytest
from engine_chats import user
from served import END, START

HI = [START, *b"user\nHi", END, 10, START, *b"assistant\n"]
LIMITS = {"max_input_len": 900, "max_kv_cache_capacity": 1024}


def ask_chat(server, **fields):
    usual = {"model": "tiny", "messages": user("Hi"), "max_tokens": 12, "temperature": 0}
    return server.strict.chat.completions.create(**usual | fields)


def ask_text(server, **fields):
    usual = {"model": "tiny", "prompt": "Hi", "max_tokens": 12, "temperature": 0}
    client = server.client if fields.get("stream") else server.strict
    return client.completions.create(**usual | fields)


def refusal(call, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        call(extra_body=fields)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert caught.value.type == "invalid_request_error"
    return caught.value
