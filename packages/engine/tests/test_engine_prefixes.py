"""The prefix cache saves rows, and never changes an answer."""

import random

import numpy as np
import pytest
from engine_graphs import decoder, tokens
from engine_vision import Model, ask, noise
from spelled_graphs import LongRope, spelled

from modelkiln.contract import InputError
from modelkiln.engine import Engine, build, scheduler


def steps_of(engine):
    """The rows of each step from now on."""
    rows = []
    engine._scheduler.observe = lambda _start, _end, count, _seconds: rows.append(count)
    return rows


def drain(stream):
    return [token for piece in stream for token in piece.token_ids]


@pytest.fixture(scope="module")
def cold(llama_folder):
    with Engine.load(llama_folder, threads=1, prefix_cache=False) as engine:
        yield engine


def test_a_repeated_system_prompt_is_not_computed_again(built):
    folder, system = built(decoder(layers=1, positions=1100), max_input_len=1050), tokens(1000)
    with Engine.load(folder, 1) as engine, Engine.load(folder, 1, prefix_cache=False) as without:
        for each, expected in ((engine, 8 + 20), (without, 1020)):
            assert each.generate(system + tokens(15), max_tokens=1).cached_tokens == 0
            rows = steps_of(each)
            done = each.generate(system + tokens(20), max_tokens=1)
            assert (sum(rows), done.cached_tokens) == (expected, 1020 - expected)


@pytest.mark.parametrize(("length", "reused"), [(31, 0), (32, 0), (33, 32), (64, 32), (65, 64)])
def test_the_same_prompt_again(llama, cold, length, reused):
    options = {"max_tokens": 40, "temperature": 1.0, "seed": 1, "repetition_penalty": 1.5}
    llama.generate(tokens(length), max_tokens=50)
    done = llama.generate(tokens(length), **options)
    assert (done, done.cached_tokens) == (cold.generate(tokens(length), **options), reused)


def test_a_conversation_reuses_its_answers(llama, cold):
    history = tokens(10)
    history += llama.generate(history, max_tokens=90).token_ids + tokens(5)
    done = llama.generate(history, max_tokens=9)
    assert (done, done.cached_tokens) == (cold.generate(history, max_tokens=9), 96)


def test_equal_pages_after_different_starts_are_not_shared(llama, cold):
    a, b, tail = tokens(32), tokens(32, seed=1), tokens(40)
    for prompt in (a + tail, b + tokens(3)):
        llama.generate(prompt, max_tokens=1)
    done = llama.generate(b + tail, max_tokens=9)
    assert (done, done.cached_tokens) == (cold.generate(b + tail, max_tokens=9), 32)


def test_prompts_of_one_batch_share_their_start(llama, cold):
    prompts, rows = [tokens(384) + tokens(length) for length in (3, 4, 5)], steps_of(llama)
    streams = [llama.stream(prompt, max_tokens=5) for prompt in prompts]
    assert list(map(drain, streams)) == [cold.generate(p, max_tokens=5).token_ids for p in prompts]
    assert sum(rows) < 2 * 384


def test_the_least_recently_used_is_evicted_from_its_end(built):
    folder = built(decoder(layers=1), max_kv_cache_capacity=6 * 32, max_batch_size=1)
    with Engine.load(folder, 1) as engine:

        def cached(seed, pages=2):
            prompt = tokens(200, seed=seed)[: 32 * pages + 1]
            return engine.generate(prompt, max_tokens=1).cached_tokens

        assert [cached(0), cached(1), cached(0), cached(2), cached(0)] == [0, 0, 64, 0, 64]
        assert cached(1) == 32


def test_the_cache_alone_grows_only_for_text_that_comes_again(llama_folder, monkeypatch):
    page = 32 * 2 * 2 * 32 * 2
    monkeypatch.setattr(scheduler, "_PREFIX_BYTES", (5 * page, 10 * page))
    with Engine.load(llama_folder, 1) as engine:

        def cached(seeds):
            return [engine.generate(tokens(100, seed=n), max_tokens=1).cached_tokens for n in seeds]

        assert not any(cached(range(9))) and engine._scheduler._pages.end == 5
        assert cached([10, 11] * 3)[-2:] == [96, 96]
        cached([12, 13, 14, 15] * 3)
        assert engine._scheduler._pages.end == 10
        engine.generate(tokens(400), max_tokens=1)
        assert engine.generate(tokens(400), max_tokens=1).cached_tokens == 384


@pytest.mark.parametrize("speculation", [{}, {"speculation": "lookup", "tree_size": 9}])
def test_a_full_cache_under_requests_that_overlap_and_leave(built, speculation):
    folder = built(decoder(layers=1), max_kv_cache_capacity=128, max_batch_size=3)
    chance, pages = random.Random(0), [tokens(32, seed=seed) for seed in range(3)]
    with Engine.load(folder, 1, **speculation) as engine:
        plain, streams, reused = Engine.load(folder, 1, prefix_cache=False), [], 0
        for _ in range(150):
            prompt = [token for page in chance.choices(pages, k=4) for token in page]
            prompt = prompt[: chance.randrange(1, 127)]
            wanted = plain.generate(prompt, max_tokens=chance.randrange(1, 40)).token_ids
            streams.append((engine.stream(prompt, max_tokens=len(wanted) + 2), wanted))
            if len(streams) > 3:
                stream, wanted = streams.pop(chance.randrange(4))
                with stream:
                    assert [next(stream).token_ids[0] for _ in wanted] == wanted
                reused += stream._sequence.reused
    assert reused > 1000


class Later(LongRope):
    """Switches at 40, after a whole page."""

    def store(self, array, name=None):
        switch = np.ndim(array) == 0 and array == 20
        return super().store(type(array)(40) if switch else array, name)


def test_long_rope_keeps_its_two_kinds_of_keys_apart(built):
    graph = spelled(Later, positions=128, layers=1)
    folder, ids = built(graph), tokens(100)
    with Engine.load(folder, 1) as engine, Engine.load(folder, 1, prefix_cache=False) as cold:
        assert engine._plan.long_rope_after == 40
        found = []
        for length, new in ((35, 2), (70, 4), (36, 3), (75, 4), (36, 30), (35, 2)):
            done = engine.generate(ids[:length], max_tokens=new)
            assert done == cold.generate(ids[:length], max_tokens=new)
            found.append(done.cached_tokens)
    assert found == [0, 0, 32, 64, 32, 32]


def test_two_images_under_one_text(tmp_path):
    folder = build(Model().save(tmp_path / "bundle"), tmp_path / "engine")
    prompts = [ask("w1 " * 40, noise(8, 8, seed), "w2") for seed in (1, 2, 1)]
    with Engine.load(folder, 1) as engine, Engine.load(folder, 1, prefix_cache=False) as cold:
        answers = [engine.generate(prompt, max_tokens=12) for prompt in prompts]
        assert answers == [cold.generate(prompt, max_tokens=12) for prompt in prompts]
    assert answers[0] != answers[1]
    assert [done.cached_tokens for done in answers] == [0, 32, answers[0].prompt_tokens // 32 * 32]


def test_the_switch_is_true_or_false(llama_folder):
    with pytest.raises(InputError, match="prefix_cache must be True or False"):
        Engine.load(llama_folder, prefix_cache="no")
