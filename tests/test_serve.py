"""`modelkiln serve`, from a checkpoint and from a Hub id."""

import json
import os
import sys
from pathlib import Path

import pytest
from end_to_end import SMOLLM2, transformers_answer
from engine_chats import user
from served import serving

COMMAND = [Path(sys.executable).with_name("modelkiln")]


@pytest.mark.torch
def test_a_checkpoint_is_built_once_for_a_batch_and_answers_as_transformers(modelkiln, chat_model):
    _, _, expected = transformers_answer(chat_model, user("w1 w2"), 8)
    cache = {"MODELKILN_CACHE": str(modelkiln.cache)}
    for builds in (True, False):
        with serving(chat_model, "--mode", "fp32", command=COMMAND, env=cache) as server:
            found = server.strict.chat.completions.create(
                model="tiny", messages=user("w1 w2"), max_tokens=8, temperature=0
            )
            assert found.choices[0].message.content == expected
            assert ("Cached the engine" in server.log()) == builds
            assert "Running fp32 on cpu" in server.log()
    (engine,) = modelkiln.engines()
    assert json.loads((engine / "plan.json").read_text())["limits"]["max_batch_size"] == 8
    said = modelkiln.refuses("serve", engine, "--port", 0, "--max-batch-size", 2)
    assert "batch size 8, not 2" in said


@pytest.mark.hub
def test_from_a_hub_id(tmp_path):
    arguments = ("--name", SMOLLM2, "--threads", len(os.sched_getaffinity(0)))
    cache = {"MODELKILN_CACHE": str(tmp_path)}
    with serving(SMOLLM2, *arguments, command=COMMAND, env=cache) as server:
        (model,) = server.strict.models.list()
        fields = {"model": model.id, "messages": user("What is the capital of France?")}
        fields |= {"temperature": 0, "max_tokens": 40}
        chunks = list(server.strict.chat.completions.create(**fields, stream=True))
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert chunks[-1].choices[0].finish_reason == "stop"
        schema = {"type": "object", "properties": {"capital": {"type": "string", "maxLength": 20}}}
        schema |= {"required": ["capital"], "additionalProperties": False}
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        found = server.strict.chat.completions.create(**fields, response_format=wanted)
        assert json.loads(found.choices[0].message.content) == {"capital": "Paris"}
