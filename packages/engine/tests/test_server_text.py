"""Awkward text and awkward engines, as a client of the server sees them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import openai
import pytest
import tokenizers
from engine_chats import user
from engine_graphs import Graph, decoder, tokens
from served import COMPLETIONS, ENGINE_COMMAND, TIMEOUT, after, chat_engine, chat_graph, serving
from usual_graphs import Usual, greedy

from modelkiln.engine import build

pytestmark = COMPLETIONS

EMOJI = [f"<0x{byte:02X}>" for byte in "🔥".encode()]
WORDS = ["<unk>", "▁The", "▁kiln", "▁is", *EMOJI, "▁very", "▁hot", ".", "</s>"]
END, CAPACITY = len(WORDS) - 1, 40
SENTENCE = " kiln is🔥 very hot."
TWO_OF_64_CPUS = """
from modelkiln.contract import cpu
files = {"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "200000 100000"}
cpu.read_system_file = lambda path: files.get(str(path), "")
cpu._allowed_cpus = lambda: set(range(64))
"""


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """Says WORDS in a ring, in SentencePiece's spelling, and speculates once it has said them."""
    root = tmp_path_factory.mktemp("speaker")
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>")
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<unk>", "</s>"])
    files = {"tokenizer": json.loads(backend.to_str()), "config": {"eos_token_id": END}}
    graph, size = Graph(), len(WORDS)
    table = np.float32([*np.roll(np.eye(size), 1, axis=1), np.full(size, 1e38)])  # one overflows
    graph.finish(graph.times(graph.op("Gather", graph.store(table), "input_ids"), 50))
    bundle = graph.save(root / "bundle", **files)
    engine = build(bundle, root / "engine", max_kv_cache_capacity=CAPACITY)
    flags = ("--stream-interval", 0, "--speculation", "lookup", "--tree-size", 16)
    machine = {"command": after(TWO_OF_64_CPUS), "env": {"OPENBLAS_NUM_THREADS": "1"}}
    with serving(engine, *flags, **machine, threads=None) as server:
        assert "speculating with lookup" in server.log()
        server.first_threads = len(list(Path(f"/proc/{server.process.pid}/task").iterdir()))
        yield server


def test_a_quota_of_2_cpus_on_a_host_of_64_gives_2_threads(speaker):
    assert speaker.first_threads == 1 + 2  # the event loop's, and the engine's


@pytest.mark.parametrize("prompt", ["The", [*range(len(WORDS)), 0, 1]], ids=["plain", "drafted"])
@pytest.mark.parametrize(
    ("fields", "text", "count", "reason"),
    [
        ({}, SENTENCE, 10, "stop"),
        ({"max_tokens": 5}, " kiln is\ufffd", 5, "length"),
        ({"stop": "ln is"}, " ki", 2, "stop"),
        ({"stop": ["never", "ver"]}, " kiln is🔥 ", 7, "stop"),
        ({"stop": "🔥 v"}, " kiln is", 7, "stop"),
        ({"stop": "hot.!"}, SENTENCE, 10, "stop"),
    ],
)
def test_where_an_answer_ends_streamed_or_not(speaker, prompt, fields, text, count, reason):
    create = speaker.client.completions.create
    whole = create(model="tiny", prompt=prompt, **fields)
    chunks = [c.choices[0] for c in create(model="tiny", prompt=prompt, stream=True, **fields)]
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, reason)
    assert whole.usage.completion_tokens == count
    assert "".join(chunk.text for chunk in chunks) == text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]


def test_each_token_is_an_event_and_an_emoji_waits_for_its_last_byte(speaker):
    stream = speaker.client.completions.create(model="tiny", prompt="The", stream=True, echo=True)
    texts = [chunk.choices[0].text for chunk in stream]
    assert texts == ["The kiln", " is", "🔥", " very", " hot", ".", ""]


def test_the_caches_end_inside_a_draft(speaker):
    fields = {"prompt": "The", "max_tokens": 100, "extra_body": {"ignore_eos": True}}
    found = speaker.client.completions.create(model="tiny", **fields)
    assert (found.usage.total_tokens, found.choices[0].finish_reason) == (CAPACITY, "length")
    assert found.choices[0].text == f"{SENTENCE} The" * 3 + " kiln is\ufffd"


def test_an_answer_that_fails_is_an_error_streamed_or_not_and_harms_no_other(speaker):
    create, poisoned = speaker.client.completions.create, [[1], [len(WORDS)]]
    with pytest.raises(openai.InternalServerError, match="overflow"):
        create(model="tiny", prompt=poisoned)
    with pytest.raises(openai.APIError, match="overflow"):
        list(create(model="tiny", prompt=poisoned, stream=True))
    assert create(model="tiny", prompt="The").choices[0].text == SENTENCE


def test_a_model_with_no_chat_template_names_the_other_endpoint(speaker):
    status, _, body = speaker.request("/v1/chat/completions", {"messages": user("The")})
    error = json.loads(body)["error"]
    assert (status, error["param"]) == (400, "messages") and "/v1/completions" in error["message"]


def test_4096_tokens_with_a_vocabulary_of_131072_on_more_threads_than_cores(tmp_path):
    """All their logits would take 2 GB."""
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *ENGINE_COMMAND]
    shape = {"hidden": 32, "layers": 1, "heads": 2, "positions": 4100, "tied": True}
    graph, prompt = decoder(vocabulary=131072, **shape), tokens(4096, 131072)
    limits = {"max_input_len": 4096, "max_kv_cache_capacity": 4100}
    with serving(
        chat_engine(tmp_path, graph, **limits), "--threads", 8, command=one_core
    ) as server:
        fields = {"model": "tiny", "prompt": prompt, "max_tokens": 1, "logprobs": 0}
        found = server.client.completions.create(**fields, temperature=0)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(status.partition("VmHWM:")[2].split()[0]) < 400_000  # the peak, in kB
    graph.finish("end0")  # onnxruntime gives the hidden states, of which the last is multiplied
    graph.nodes.pop("head")
    logits = graph.dense["table"] @ graph.reference(prompt)[-1]
    expected = logits.max() - np.log(np.exp(logits).sum())
    assert found.choices[0].logprobs.token_logprobs == pytest.approx([expected], abs=1e-3)


def test_an_engine_of_the_onnxruntime_back_end(tmp_path):
    graph = chat_graph(layers=1, graph=Usual)
    expected = bytes(greedy(graph, b"Hi", 4)).decode(errors="replace")
    fields = {"model": "tiny", "prompt": "Hi", "max_tokens": 4, "temperature": 0, "n": 3}
    engine = chat_engine(tmp_path, graph, backend="onnxruntime", max_batch_size=2)
    with serving(engine) as server:
        found = server.strict.completions.create(**fields)
    assert [choice.text for choice in found.choices] == [expected] * 3


def test_a_runner_that_this_machine_lacks_is_refused_with_the_reason(tmp_path):
    env = os.environ | {"MODELKILN_CACHE": str(tmp_path), "MODELKILN_RUNNER_PATH": ""}
    words = [*ENGINE_COMMAND, "serve", chat_engine(tmp_path), "--port", "0", "--runner", "cuda"]
    done = subprocess.run(words, capture_output=True, text=True, env=env, timeout=TIMEOUT)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ") and "cuda" in done.stderr
