"""Decoders that run in onnxruntime, behind the same interface."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from engine_graphs import decoder, error, logits_of, tokens
from onnx import TensorProto
from usual_graphs import Odd, Usual, command, greedy, odd

from modelkiln.contract import InputError, LimitError, ModelkilnError, RunnerError, UnsupportedError
from modelkiln.engine import Engine, build, footprint

PROMPT = tokens(9)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """One model on both back ends."""
    folder = tmp_path_factory.mktemp("twins")
    bundle = decoder(graph=Usual).save(folder / "bundle")
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(200)}, "w0")
    tokenizers.Tokenizer(words).save(str(bundle / "tokenizer.json"))
    limits = {"max_input_len": 300, "max_kv_cache_capacity": 320, "max_batch_size": 2}
    for name in ("native", "onnxruntime"):
        build(bundle, folder / name, backend=name, profiling_detailed=True, **limits)
    shutil.rmtree(bundle)
    return folder


@pytest.fixture
def native(twins):
    with Engine.load(twins / "native", threads=1) as engine:
        yield engine


@pytest.fixture
def engine(twins):
    with Engine.load(twins / "onnxruntime", threads=1) as engine:
        yield engine


def test_auto_says_which_node_stopped_the_lowering(tmp_path):
    graph, folder = odd(), tmp_path / "engine"
    done = command("build", "--onnx-dir", graph.save(tmp_path / "b"), "--engine-dir", folder)
    assert "node 'odd' (Softsign)" in done.stderr and "runs it in onnxruntime" in done.stderr
    with Engine.load(folder, threads=1) as engine:
        assert engine.runner == "onnxruntime (CPUExecutionProvider)"
        assert error(engine.logits(tokens(300)), graph.reference(tokens(300))) < 1e-5
        assert engine.generate(PROMPT, max_tokens=6).token_ids == greedy(graph, PROMPT, 6)
    report = json.loads(command("inspect", folder, "--json").stdout)
    assert report["options"]["backend"] == "onnxruntime"
    assert report["memory"]["cache_bytes"] == 4 * 4096 * 2 * 2 * 16 * 4


@pytest.mark.parametrize(
    "setting",
    [
        {"backend": "native"},
        {"max_lora_rank": 8},
        {"eagle_base": True},
        {"max_verify_tree_size": 8},
        {"kv_dtype": "int8"},
        {"activations": "float"},
    ],
)
def test_a_native_setting_fails_with_the_node(built, setting):
    with pytest.raises(UnsupportedError, match=f"node 'odd'.*Leave out {next(iter(setting))}"):
        built(odd(), **setting)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0, "seed": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    ],
)
def test_it_samples_as_the_native_back_end_does(engine, native, options):
    expected = native.generate(PROMPT, max_tokens=20, **options)
    assert engine.generate(PROMPT, max_tokens=20, **options) == expected


def test_stop_strings_and_limits(engine, native):
    stop = f" w{native.generate(PROMPT, max_tokens=5).token_ids[-1]}"
    pieces = list(engine.stream(PROMPT, stop=stop))
    assert pieces == list(native.stream(PROMPT, stop=stop))
    assert pieces[-1].finish_reason == "stop"
    full = engine.generate(tokens(300))
    assert (len(full.token_ids), full.finish_reason) == (20, "length")
    assert full.token_ids == native.generate(tokens(300)).token_ids
    with pytest.raises(LimitError, match="301 tokens"):
        engine.logits(tokens(301))
    with pytest.raises(InputError, match="token id 200"):
        engine.logits([200])


def test_threads_and_more_streams_than_places(engine, native):
    prompts = [tokens(count) for count in (1, 7, 33, 5, 12)]
    expected = [native.generate(prompt, max_tokens=8).token_ids for prompt in prompts]
    with ThreadPoolExecutor(5) as pool:
        answers = pool.map(lambda prompt: engine.generate(prompt, max_tokens=8).token_ids, prompts)
        assert list(answers) == expected
    streams = [engine.stream(prompt, max_tokens=8) for prompt in prompts]
    streams[1].close()
    for index in (4, 0):
        assert [piece.token_ids[0] for piece in streams[index]] == expected[index]
    engine.close()
    with pytest.raises(InputError, match="closed"):
        engine.generate(PROMPT)


def test_what_it_cannot_do_is_refused_by_name(twins, engine, tmp_path):
    for name, value in {"speculation": "lookup", "provider": "abacus"}.items():
        with pytest.raises(ModelkilnError, match=name):
            Engine.load(twins / "onnxruntime", **{name: value})
    with pytest.raises(ModelkilnError, match="provider"):
        Engine.load(twins / "native", provider="cpu")
    with pytest.raises(ModelkilnError, match=r"(?i)adapter"):
        engine.load_adapter("a", tmp_path)


def test_a_provider_asks_for_onnxruntime(built):
    folder = built(decoder(graph=Usual, layers=1), provider="cpu")
    with Engine.load(folder, threads=1) as engine:
        assert engine.runner == "onnxruntime (CPUExecutionProvider)"
    with pytest.raises(UnsupportedError, match=r"no 'abacus' execution provider.*cpu"):
        built(odd(), provider="abacus")


class Pruned(Odd):
    def finish(self, value):
        return super().finish(self.op("Slice", value, *map(self.store, ([-1], [2**31], [1]))))


class Kept(Odd):
    def finish(self, value):
        count = self.input("num_logits_to_keep", TensorProto.INT64, [])
        start = self.op("Mul", count, self.store([-1]))
        return super().finish(self.op("Slice", value, start, *map(self.store, ([2**31], [1]))))


class Merged(Odd):
    """Its logits are wrong if the flag is, or if several tokens follow a cache."""

    def finish(self, value):
        flag = self.input("use_cache_branch", TensorProto.BOOL, [1])
        past = self.op("Shape", "past_key_values.0.key", start=2, end=3)
        wrong = self.op("Xor", flag, self.op("Greater", past, self.store([0])))
        several = self.op("Greater", self.op("Shape", "input_ids", start=1), self.store([1]))
        wrong = self.op("Or", wrong, self.op("And", flag, several))
        return super().finish(self.op("Where", wrong, self.op("Neg", value), value))


class OpenHeads(Odd):
    head_axis = "kv_cache_dim"


@pytest.mark.parametrize("kind", [Pruned, Kept, Merged, OpenHeads])
def test_the_ways_of_exporters(built, kind):
    files = {"config": {"hidden_size": 64, "num_attention_heads": 4}}
    plain, ids = odd(rotary="node"), tokens(260)
    with Engine.load(built(odd(kind, rotary="node"), files), threads=1) as engine:
        assert error(engine.logits(ids), plain.reference(ids)) < 1e-5
        assert engine.generate(ids, max_tokens=3).token_ids == greedy(plain, ids, 3)


def test_inputs_that_cannot_be_fed_are_named(built):
    with pytest.raises(UnsupportedError, match=r"node 'odd'.*head size of past_key_values\.0"):
        built(odd(OpenHeads))
    graph = odd()
    graph.input("mood", TensorProto.FLOAT, [1])
    with pytest.raises(UnsupportedError, match="its input mood"):
        built(graph)


def test_the_config_and_the_memory_bound_the_limits(built, monkeypatch):
    with pytest.raises(LimitError, match="has 100 positions"):
        built(odd(), {"config": {"n_positions": 100}}, max_kv_cache_capacity=101)
    monkeypatch.setattr(footprint, "memory_budget", lambda: 3_000_000)
    with pytest.raises(LimitError, match=r"cache 4\.2 MB"):
        built(odd())


def test_a_failed_request_leaves_the_engine_usable(built):
    graph = odd(positions=16)
    graph.tensors["table"][7] = np.nan
    folder = built(graph)
    with Engine.load(folder, threads=1) as engine:
        with pytest.raises(RunnerError, match="not finite"):
            engine.generate([7])
        with pytest.raises(RunnerError, match="onnxruntime failed"):
            engine.logits([1] * 17)
        assert np.array_equal(engine.logits([1, 2]), logits_of(folder, [1, 2], threads=1))


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_a_profile_is_a_chrome_trace_with_node_names(twins, tmp_path, backend):
    trace = tmp_path / "trace.json"
    asked = ("generate", twins / backend, "w1", "--raw", "--max-tokens", 3, "--threads", 1)
    for _ in range(2):
        assert command(*asked, "--profile", trace).stdout == command(*asked).stdout
    events = json.loads(trace.read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"X"}
    steps = [event for event in events if event["name"] == "step"]
    attentions = [e for e in events if "attention1" in e.get("args", {}).get("nodes", ())]
    attentions = [event for event in attentions if event["name"] != "rotary"]
    assert len(steps) == len(attentions) == 3
    assert sum(event["name"] == "sampling" for event in events) == 3
    for step, event in zip(steps, attentions, strict=True) if backend == "native" else ():
        assert step["ts"] < event["ts"] < event["ts"] + event["dur"] < step["ts"] + step["dur"]

    trace.write_text("my notes")
    assert "no trace" in command(*asked, "--profile", trace, status=2).stderr
    assert trace.read_text() == "my notes"
