"""The flags of `generate`, which `run` shares, and chat."""

import json
import os
import pty
import shutil

import pytest
from end_to_end import TIMEOUT, finish, transformers_answer, user

from modelkiln.engine import Engine, runners

pytestmark = pytest.mark.torch

PROMPT = "w1 w2 w3"


@pytest.mark.parametrize("raw", [False, True])
def test_the_template_is_applied_unless_raw(modelkiln, chat_model, chat_engine, raw):
    prompt, ids, text = transformers_answer(chat_model, PROMPT if raw else [user(PROMPT)], 12)
    command = ("generate", chat_engine, PROMPT, "--max-tokens", 12, *["--raw"] * raw)
    assert modelkiln.json(*command, "--runner", "cpu", "--threads", 3) == {
        "text": text,
        "token_ids": ids,
        "finish_reason": "length",
        "prompt_tokens": len(prompt),
        "runner": "cpu",
    }
    streamed = modelkiln(*command)
    assert streamed.stdout == text + "\n"
    assert streamed.stderr == (
        f"Running fp32 on {runners.available()[0]}\nStopped at token 12: --max-tokens.\n"
    )


def test_every_sampling_flag_reaches_the_engine(modelkiln, chat_engine):
    options = {
        "max_tokens": 200,
        "temperature": 1.3,
        "top_k": 30,
        "top_p": 0.95,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "seed": 7,
    }
    with Engine.load(chat_engine) as engine:
        expected = engine.generate([user(PROMPT)], **options).token_ids
        for name in options:
            others = {key: value for key, value in options.items() if key != name}
            assert engine.generate([user(PROMPT)], **others).token_ids != expected, name
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    for command in ("generate", "run"):
        assert modelkiln.json(command, chat_engine, PROMPT, *flags)["token_ids"] == list(expected)


def test_an_answer_ends_at_a_stop_string_or_the_end_token(modelkiln, own_model):
    _, ids, text = transformers_answer(own_model, PROMPT, 12)
    (own_model / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[8]}))
    words = text.split()
    command = ("run", own_model, PROMPT, "--raw", "--mode", "fp32", "--max-tokens", 12)
    ended = modelkiln.json(*command)
    assert (ended["text"].split(), ended["finish_reason"]) == (words[: ids.index(ids[8])], "stop")
    assert modelkiln.json(*command, "--ignore-eos")["token_ids"] == ids
    stop = f"{words[3][-1]} {words[4][:2]}"
    stopped = modelkiln(*command, "--stop", "never", "--stop", stop)
    assert stopped.stdout == text[: text.index(stop)] + "\n"


def test_generate_imports_no_other_stage(modelkiln, chat_engine):
    modelkiln.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    lines = modelkiln("generate", chat_engine, PROMPT, "--max-tokens", 1).stderr.splitlines()
    names = {line.rpartition("|")[2].strip() for line in lines}
    assert "tokenizers" in names
    others = {f"modelkiln.{stage}" for stage in ("export", "quantize", "nativebuild")}
    heavy = {"huggingface_hub", "onnx", "onnx_ir", "onnxruntime", "pydantic", "rich", "filelock"}
    assert not names & (others | heavy)


def test_a_reader_that_leaves_causes_no_traceback(modelkiln, chat_engine):
    reader, writer = os.pipe()
    os.close(reader)
    process = modelkiln.start("generate", chat_engine, PROMPT, "--quiet", stdout=writer)
    os.close(writer)
    assert finish(process, status=1).stderr == ""


def test_a_terminal_is_not_driven_by_the_models_text(modelkiln, own_model):
    path = own_model / "tokenizer.json"
    path.write_text(path.read_text().replace('"▁w', '"▁\\u001b[2J'))
    command = ("run", own_model, "?", "--max-tokens", 4)
    assert "\x1b[2J" in modelkiln(*command).stdout
    ours, theirs = pty.openpty()
    finish(modelkiln.start(*command, stdout=theirs))
    shown = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert rb"\x1b[2J" in shown
    assert b"\x1b" not in shown


def test_a_chat_remembers_until_it_is_cleared(modelkiln, chat_model, chat_engine):
    def reply(*messages):
        return transformers_answer(chat_model, list(messages), 6)[2]

    first, fresh = reply(user("w1")), reply(user("w2"))
    second = reply(user("w1"), {"role": "assistant", "content": first}, user("w2"))
    assert second != fresh
    lines = "w1\n\nw2\n/clear\nw2\n/exit\nw3\n"
    done = modelkiln("run", chat_engine, "--max-tokens", 6, stdin=lines)
    assert done.stdout.splitlines() == [first, second, fresh]


def test_a_full_context_ends_only_a_piped_chat(modelkiln, chat_model, chat_engine):
    command, lines = ("run", chat_engine, "--max-tokens", 6), "w1 " * 100 + "\nw2\n"
    assert modelkiln(*command, stdin=lines, status=2).stdout == ""
    ours, theirs = pty.openpty()
    os.write(ours, f"{lines}\x04".encode())
    with modelkiln.start(*command, stdin=theirs) as process:
        stdout, stderr = process.communicate(timeout=TIMEOUT)
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0
    assert stdout == transformers_answer(chat_model, [user("w2")], 6)[2] + "\n"
    assert "error: " in stderr
    assert "That turn is left out" in stderr


def test_a_chat_explains_bytes_that_are_not_text(modelkiln, chat_engine, tmp_path):
    (tmp_path / "chat.txt").write_bytes("naïve\n".encode("latin-1"))
    modelkiln.environment["PYTHONIOENCODING"] = "utf-8:strict"
    with (tmp_path / "chat.txt").open() as file:
        done = finish(modelkiln.start("run", chat_engine, stdin=file), None, status=2)
    assert "UTF-8" in done.stderr


def test_an_engine_needs_nothing_from_where_it_was_built(modelkiln, chat_bundle, chat_engine):
    bundle = shutil.copytree(chat_bundle, modelkiln.folder / "bundle")
    limits = ("--max-input-len", 8, "--max-kv-cache-capacity", 20, "--max-batch-size", 1)
    assert modelkiln("build", "--onnx-dir", bundle, "--engine-dir", "a", *limits).stdout == "a\n"
    shutil.rmtree(bundle)
    (modelkiln.folder / "a").rename(modelkiln.folder / "b")
    expected = modelkiln.json("generate", chat_engine, PROMPT, "--max-tokens", 15)
    assert modelkiln.json("generate", "b", PROMPT) == expected
