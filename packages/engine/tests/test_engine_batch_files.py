"""`generate --input-file`, the flags of speculation, and adapters with both."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from engine_adapter_files import name_modules, write_adapter
from engine_drafters import Oracle
from engine_graphs import decoder, tokens
from engine_vision import Model, ask, noise, tokenizer
from PIL import Image
from typer.testing import CliRunner

from modelkiln.contract.command import make_app
from modelkiln.engine import Engine, build
from modelkiln.engine.commands import COMMANDS

CHAT = "{% for m in messages %}w9 {{ m.content }} {% endfor %}"


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, graph = tmp_path_factory.mktemp("batch"), decoder()
    name_modules(graph)
    files = {"tokenizer": tokenizer(), "tokenizer_config": {"chat_template": CHAT}}
    limits = {"max_input_len": 100, "max_kv_cache_capacity": 128, "max_batch_size": 3}
    return build(graph.save(root / "bundle", **files), root / "engine", max_lora_rank=4, **limits)


@pytest.fixture
def cold(folder):
    def answer(prompt, adapter=None, **options):
        with Engine.load(folder, 1, prefix_cache=False) as engine:
            if adapter:
                engine.load_adapter("cold", adapter)
            return engine.generate(prompt, adapter=adapter and "cold", **options)

    return answer


def generate(*words):
    words = ["generate", *map(str, words), "--threads", "1"]
    return CliRunner().invoke(make_app("", COMMANDS), words, catch_exceptions=False)


@pytest.fixture
def run(folder, tmp_path):
    """Gives the command's result, and the responses if there are any."""

    def run(batch, *flags, engine=folder, output=tmp_path / "out.json"):
        (tmp_path / "in.json").write_text(json.dumps(batch))
        files = ("--input-file", tmp_path / "in.json", "--output-file", output)
        result = generate(engine, *files, *flags)
        return result, json.loads(output.read_text()).get("responses") if output.exists() else None

    return run


@pytest.mark.parametrize(("size", "widest"), [(None, 3), (2, 2), (1, 1)])
def test_each_response_equals_its_solo_run(run, cold, tmp_path, size, widest):
    a, b = write_adapter(tmp_path / "a", 0), write_adapter(tmp_path / "b", 1)
    chats, adapters = [user("w1 w2 " * n) for n in (20, 20, 20, 1, 9)], [a, b, None, None, a]
    settings = {"temperature": 0.8, "top_p": 0.9, "top_k": 20}
    batch = settings | {
        "batch_size": size,
        "max_generate_length": 25,
        "apply_chat_template": True,
        "available_lora_weights": {"a": str(a), "b": "b"},  # the second is beside the file
        "requests": [
            {"messages": chat} | ({"lora_name": at.name} if at else {})
            for chat, at in zip(chats, adapters, strict=True)
        ],
    }
    result, responses = run(batch, "--seed", 3)
    assert (result.exit_code, result.stdout) == (0, f"{tmp_path / 'out.json'}\n")
    for index, (chat, adapter) in enumerate(zip(chats, adapters, strict=True)):
        done = cold(chat, adapter, max_tokens=25, seed=3, **settings)
        assert responses[index] == {
            "request_idx": index,
            "output_text": done.text,
            "token_ids": done.token_ids,
            "finish_reason": "length",
            "prompt_tokens": done.prompt_tokens,
        }
    assert len({response["output_text"] for response in responses}) == 5

    trace = tmp_path / "trace.json"
    run(batch | {"requests": [{"messages": user("")}] * 5}, "--profile", trace)
    events = json.loads(trace.read_text())["traceEvents"]
    assert max(event.get("args", {}).get("rows", 0) for event in events) == widest


def test_flags_override_the_file_and_raw_text_is_joined(run, cold):
    parts = [{"type": "text", "text": "w1 "}, {"type": "text", "text": "w2 "}]
    batch = {"requests": [{"messages": user(parts) + user("w3")}], "apply_chat_template": False}
    batch |= {"temperature": 5, "max_generate_length": 99}
    stop = cold("w1 w2 w3", max_tokens=9).text.split()[5]
    result, (response,) = run(batch, "--temperature", 0, "--max-tokens", 9, "--stop", stop)
    assert response["output_text"] == cold("w1 w2 w3", max_tokens=9, stop=stop).text
    assert response["finish_reason"] == "stop"
    assert "--temperature overrides the file's temperature" in result.stderr


def test_a_failing_request_loses_no_others(run, cold):
    chats = [user("w1"), user("w1 " * 200), user("w2")]
    result, responses = run({"requests": [{"messages": chat} for chat in chats]})
    assert result.exit_code == 2 and "1 of 3 requests failed" in result.stderr
    assert "201 tokens" in responses[1]["error"]
    assert [r["output_text"] for r in responses] == [cold(chats[0]).text, "", cold(chats[2]).text]


def test_images_come_from_files(run, tmp_path):
    engine, picture = build(Model().save(tmp_path / "bundle"), tmp_path / "vision"), noise(8, 8)
    Image.fromarray(picture).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("no picture")
    batch = {"requests": [{"messages": ask("IMAGE", "w1")} for _ in range(2)]}
    for request, name in zip(batch["requests"], ("a.png", "b.png"), strict=True):
        request["messages"][0]["content"][0] = {"type": "image", "image": name}
    _, responses = run(batch, "--max-tokens", 9, engine=engine)
    with Engine.load(engine, 1) as loaded:
        assert (
            responses[0]["token_ids"] == loaded.generate(ask(picture, "w1"), max_tokens=9).token_ids
        )
    assert "b.png" in responses[1]["error"]
    assert "request 0: This model takes only text" in run(batch)[0].stderr


GOOD = {"messages": user("w1")}
LOST = [{"type": "image", "image": "lost.png"}]


@pytest.mark.parametrize(
    ("batch", "flags", "message"),
    [
        ({"temprature": 1}, (), "'temprature' is not supported. Did you mean 'temperature'?"),
        ({"max_generate_length": 0}, (), "max_generate_length must be at least 1, not 0"),
        ({"top_p": "0.9"}, (), "top_p must be a number"),
        ({"batch_size": 0}, (), "batch_size must be a whole number from 1"),
        ({"batch_size": 4}, (), "batch_size is 4, and this engine takes at most 3"),
        ({"apply_chat_template": "no"}, (), "must be true or false"),
        ({"apply_chat_template": True}, ("--raw",), "but --raw was given"),
        ({"available_lora_weights": {"a": "lost"}}, (), "'a' is to be at 'lost'"),
        ({"requests": None}, (), "requests must be a list"),
        ({"requests": [GOOD, "w1"]}, (), "request 1: Expected an object"),
        ({"requests": [GOOD, {}]}, (), "request 1: A chat needs a list"),
        ({"requests": [GOOD | {"seed": 1}]}, (), "request 0: The key 'seed' is not supported"),
        ({"requests": [GOOD | {"lora_name": "a"}]}, (), "lora_name is 'a', but"),
        ({"requests": [{"messages": user(LOST)}]}, (), "'lost.png', but there is no such file"),
        ({"requests": [{"messages": [{"role": "User", "content": ""}]}]}, (), "spelt 'user'"),
        ({}, ("--speculation", "lokup"), "speculation must be auto, none, lookup"),
        ({}, ("--json",), "--json is for a PROMPT"),
        ({}, ("--image", "a.png"), "--image is for a PROMPT"),
    ],
)
def test_a_fault_is_named_before_any_work(run, batch, flags, message):
    result, responses = run({"requests": [GOOD]} | batch, *flags)
    assert (result.exit_code, responses) == (2, None)
    assert message in result.stderr and "Answering" not in result.stderr


def test_only_earlier_responses_are_replaced(run, tmp_path):
    assert run({"requests": []})[1] == []
    _, earlier = run({"requests": [GOOD]}, "--max-tokens", 2)
    assert len(earlier) == 1 and run({"requests": [GOOD], "batch_size": 9})[1] == earlier
    result, _ = run({"requests": [GOOD]}, output=tmp_path / "in.json")
    assert "is not a file of responses" in result.stderr
    assert json.loads((tmp_path / "in.json").read_text()) == {"requests": [GOOD]}


def test_acceptance_is_reported(folder, cold, tmp_path):
    adapter = write_adapter(tmp_path / "a", 0)
    flags = ("--max-tokens", 30, "--adapter", adapter, "--speculation", folder, "--tree-size", 6)
    found = json.loads(generate(folder, "w1", *flags, "--json").stdout)
    assert found["token_ids"] == cold(user("w1"), adapter, max_tokens=30).token_ids
    tally = found["acceptance"]
    assert 1 + tally["steps"] + tally["accepted"] == 30
    assert tally["tokens_per_verification"] > 1
    said = generate(folder, "w1", *flags, "--no-prefix-cache").stderr
    assert f"{tally['tokens_per_verification']:.2f} tokens per verification" in said


@pytest.mark.parametrize("speculating", [False, True])
def test_one_prompt_under_each_adapter_and_a_reloaded_one(folder, cold, tmp_path, speculating):
    a, b, c = (write_adapter(tmp_path / str(seed), seed) for seed in range(3))
    prompt = tokens(70)
    expected = [cold(prompt, adapter, max_tokens=20) for adapter in (a, b, None, c)]
    assert len({done.text for done in expected}) == 4
    oracle = Oracle(prompt + done.token_ids for done in expected)
    options = {"speculation": oracle, "tree_size": 9} if speculating else {}
    with Engine.load(folder, 1, **options) as engine:
        engine.load_adapter("a", a)
        engine.load_adapter("b", b)
        for cached in (0, 64):
            streams = [engine.stream(prompt, max_tokens=20, adapter=n) for n in ("a", "b", None)]
            answers = [stream.completion(list(stream)) for stream in streams]
            assert answers == expected[:3]
            assert {done.cached_tokens for done in answers} == {cached}
            assert not speculating or all(done.acceptance.accepted for done in answers)
        engine.unload_adapter("a")  # so that the new one takes its number in the runner
        engine.load_adapter("a", c)
        done = engine.generate(prompt, max_tokens=20, adapter="a")
        assert (done, done.cached_tokens) == (expected[3], 0)


def test_threads_that_leave_and_reload_adapters_while_a_draft_model_runs(folder, cold, tmp_path):
    adapters = {"a": write_adapter(tmp_path / "a", 0), None: None}
    prompt = tokens(70)
    expected = {n: cold(prompt, path, max_tokens=12).token_ids for n, path in adapters.items()}
    with Engine.load(folder, 1, speculation=folder, tree_size=5) as engine:
        engine.load_adapter("a", adapters["a"])

        def work(number):
            name, wanted = ("a", None)[number % 2], number % 13
            if number % 7 == 0:
                engine.load_adapter("a", adapters["a"])
            pieces = islice(engine.stream(prompt, max_tokens=12, adapter=name), wanted)
            assert [piece.token_ids[0] for piece in pieces] == expected[name][:wanted]

        with ThreadPoolExecutor(5) as pool:
            list(pool.map(work, range(39)))
        assert engine.generate(prompt, max_tokens=1).cached_tokens == 64
        assert not engine._scheduler._running


def test_json_lines_give_the_same_responses(run, folder, tmp_path):
    write_adapter(tmp_path / "a", 0)
    settings = {"max_generate_length": 5, "available_lora_weights": {"a": "a"}}
    requests = [{"messages": user("w1\u2028w2")}, GOOD | {"lora_name": "a"}, GOOD]
    _, responses = run(settings | {"requests": requests})
    lines = [json.dumps(row, ensure_ascii=False) for row in (settings, *requests)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")

    def answer(output):
        return generate(folder, "--input-file", source, "--output-file", output)

    for _ in range(2):  # the second replaces the first
        assert answer(output).exit_code == 0
        assert [json.loads(line) for line in output.read_text().splitlines()] == responses
    assert answer(tmp_path / "out.json").exit_code == 0
    assert json.loads((tmp_path / "out.json").read_text()) == {"responses": responses}
    assert "is not a file of responses" in answer(source).stderr

    source.write_text(json.dumps(settings | {"requests": requests}, indent=1))  # only by its name
    assert answer(output).exit_code == 0
    assert json.loads(output.read_text()) == {"responses": responses}

    faults = {"{": "line 3 is not valid JSON", "[]": "line 3 should hold a JSON object"}
    faults[lines[0]] = "line 3: The key 'max_generate_length' is not supported"
    for line, message in faults.items():
        source.write_text(f"{lines[1]}\n\n{line}\n", encoding="utf-8")
        assert message in answer(output).stderr
