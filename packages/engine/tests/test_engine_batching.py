"""Nothing around a sequence changes its result: chunking, threads, the batch, or who left it."""

import numpy as np
import pytest
from engine_graphs import Graph, decoder, error, logits_of, tokens

from modelkiln.contract import RunnerError
from modelkiln.engine import Engine
from modelkiln.engine.runners.abi import NONE, PAGE_SLOTS, ROW

SAMPLING = [
    {},
    {"temperature": 1.0, "seed": 5},
    {"temperature": 1.3, "top_k": 50, "top_p": 0.9, "seed": 6, "repetition_penalty": 1.3},
]


class Recorder:
    """Stands between a scheduler and its session, and notes each step's rows."""

    def __init__(self, engine):
        self._session, engine._scheduler._session = engine._scheduler._session, self
        self.steps = []

    def step(self, rows, indices, samplers, logits, seconds):
        found = [(row[4], row[-2], row[-1]) for row in ROW.iter_unpack(rows)]
        pages = [slot // PAGE_SLOTS for slot, _, _ in found]
        heads = sum(bool(wants) or sampler != NONE for _, wants, sampler in found)
        self.steps.append({"pages": pages, "logit rows": heads})
        return self._session.step(rows, indices, samplers, logits, seconds)

    def release_pages(self, first_page):
        self._session.release_pages(first_page)

    @property
    def rows(self):
        return [len(step["pages"]) for step in self.steps]

    @property
    def pages(self):
        return {page for step in self.steps for page in step["pages"]}


@pytest.fixture
def llama(llama_folder):
    """These tests repeat prompts and count their rows."""
    with Engine.load(llama_folder, threads=2, prefix_cache=False) as engine:
        yield engine


def drain(stream):
    return [token for piece in stream for token in piece.token_ids]


@pytest.mark.parametrize(
    ("model", "kv_dtype"),
    [
        ({"storage": "fp32"}, "fp32"),
        ({"storage": "bf16", "windows": [40, -1], "head_norms": True}, "fp16"),
        ({"storage": "q8", "hidden": 72}, "int8"),
        ({"storage": "q4", "accuracy_level": 4}, "fp16"),
    ],
)
def test_logits_are_bit_identical(built, model, kv_dtype):
    folder, ids = built(decoder(**model), kv_dtype=kv_dtype), tokens(300)
    whole = logits_of(folder, ids, threads=1)
    for threads in (2, 3, 8):
        assert np.array_equal(logits_of(folder, ids, threads=threads), whole), threads
    with Engine.load(folder, threads=2) as engine:
        for length in (1, 2, 7, 31, 32, 33, 64, 65, 129, 257):
            assert np.array_equal(engine.logits(ids[:length]), whole[:length]), length
        # These take rows from every step, so the chunks fall elsewhere.
        others = [engine.stream(tokens(length)) for length in (1, 230, 400)]
        assert np.array_equal(engine.logits(ids), whole)
        assert all(stream._sequence.cached for stream in others)


@pytest.mark.parametrize("length", [1, 32, 255, 256, 257, 400])
def test_decoding_follows_the_logits_of_a_prefill(llama, length):
    answer = llama.generate(tokens(length), max_tokens=40).token_ids
    logits = llama.logits((tokens(length) + answer)[:400])[length - 1 :][:40]
    assert logits.argmax(axis=1).tolist() == answer[: len(logits)]


@pytest.mark.parametrize("options", SAMPLING)
def test_prompts_together_late_and_beyond_the_slots(llama, options):
    options = options | {"max_tokens": 40}
    prompts = [tokens(length) for length in (1, 7, 33, 300, 2)]
    alone = [llama.generate(prompt, **options).token_ids for prompt in prompts]
    assert len(set(map(tuple, alone))) == 5
    recorder = Recorder(llama)
    streams = [llama.stream(prompt, **options) for prompt in prompts[:2]]
    early = [next(streams[0]).token_ids[0] for _ in range(5)]
    streams += [llama.stream(prompt, **options) for prompt in prompts[2:]]
    together = [drain(stream) for stream in reversed(streams)][::-1]
    together[0] = early + together[0]
    assert together == alone
    assert recorder.rows[:40] == [1 + 7, 2, 2, 2, 2, 2 + 33] + [3] * 34  # three slots


def test_each_sequence_keeps_its_own_options(llama):
    prompt = tokens(7)
    alone = [llama.generate(prompt, max_tokens=30, **options).token_ids for options in SAMPLING]
    streams = [llama.stream(prompt, max_tokens=30, **options) for options in SAMPLING]
    assert [drain(stream) for stream in streams] == alone
    assert len(set(map(tuple, alone))) == 3


def test_a_long_prompt_does_not_stall_an_answer(llama):
    long, short = llama.stream(tokens(400)), llama.stream(tokens(1))
    recorder = Recorder(llama)
    next(short)
    assert recorder.rows == [256]
    next(long)
    assert recorder.rows == [256, 145 + 1]


def test_a_full_batch_at_full_length(built):
    folder = built(decoder(layers=1), max_kv_cache_capacity=33, max_batch_size=300)
    with Engine.load(folder, threads=2) as engine:
        alone = [engine.generate(tokens(3, seed=seed)).token_ids for seed in range(7)]
        streams = [engine.stream(tokens(3, seed=index % 7)) for index in range(310)]
        assert [drain(stream) for stream in streams] == [alone[i % 7] for i in range(310)]


def close(streams):
    for stream in streams:
        stream.close()


@pytest.mark.parametrize("leave", [close, list.clear], ids=["closed", "dropped"])
def test_a_stream_that_leaves_frees_its_slot_and_pages(llama, leave):
    alone, recorder = llama.generate(tokens(40), max_tokens=9).token_ids, Recorder(llama)
    for _ in range(20):  # more pages in all than the cache has
        streams = [llama.stream(tokens(40, seed=seed)) for seed in range(5)]  # two are queued
        next(streams[0])
        leave(streams)
    recorder.steps, earlier = [], recorder.pages
    assert llama.generate(tokens(40), max_tokens=9).token_ids == alone
    assert recorder.rows == [40] + [1] * 8
    assert earlier == set(range(6))


def test_a_closed_stream_gives_nothing_more(llama):
    with llama.stream(tokens(3)) as stream:
        llama.generate(tokens(4), max_tokens=5)  # so that it has unread tokens
        next(stream)
    assert list(stream) == []


def test_an_interrupted_step_loses_nothing(llama, monkeypatch):
    alone = llama.generate(tokens(40), max_tokens=9).token_ids
    stream, recorder = llama.stream(tokens(40), max_tokens=9), Recorder(llama)

    def interrupted(*arguments):
        Recorder.step(recorder, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(recorder, "step", interrupted)
        for call in (llama.generate, llama.logits):
            with pytest.raises(KeyboardInterrupt):
                call(tokens(5))
    recorder.steps = []
    assert drain(stream) == alone
    assert recorder.rows == [40] + [1] * 8


def test_a_sequence_that_overflows_fails_alone(built):
    g = Graph()
    x = g.embed(200, 16)
    g.tensors["table"][199] = 1e30
    squared = g.op("Mul", x, x)
    g.finish(g.linear("head", g.attention("attention", x, squared, squared, 1, 1, 16), 16, 199))
    with Engine.load(built(g), threads=2) as engine:
        prompts = [tokens(length, 199) for length in (5, 9)]
        alone = [engine.generate(prompt, max_tokens=6).token_ids for prompt in prompts]
        first, bad, last = (
            engine.stream(prompt, max_tokens=6) for prompt in (prompts[0], [199] * 40, prompts[1])
        )
        assert [drain(first), drain(last)] == alone
        with pytest.raises(RunnerError, match="overflow: a key or value is not finite"):
            next(bad)
        assert list(bad) == []
        # These get the pages that it had begun to fill.
        again = [engine.stream(prompt, max_tokens=6) for prompt in prompts * 2]
        assert [drain(stream) for stream in again] == alone * 2


def test_a_long_prompt_with_a_large_vocabulary(built):
    size, length = 131072, 4096
    settings = {"layers": 1, "hidden": 16, "inner": 16, "heads": 1, "kv_heads": 1, "tied": True}
    graph = decoder(vocabulary=size, positions=length + 8, **settings)
    folder = built(graph, max_input_len=length, max_kv_cache_capacity=length + 8)
    ids = tokens(length, size)
    with Engine.load(folder, threads=2) as engine:
        recorder = Recorder(engine)
        answer = engine.generate(ids, max_tokens=4).token_ids
    assert sum(recorder.rows) == length + 3
    assert sum(step["logit rows"] for step in recorder.steps) == 4
    # onnxruntime gives the hidden states, as all the logits would take 2 GiB.
    graph.connect("logits", 0, "end0")
    hidden = graph.reference(ids + answer[:-1])
    assert answer == (hidden[-4:] @ graph.dense["table"].T).argmax(axis=1).tolist()
    folder = built(graph, max_input_len=length, max_kv_cache_capacity=length)
    assert error(logits_of(folder, ids), hidden[:length]) < 1e-4
