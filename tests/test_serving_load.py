"""32 clients make 1,000 requests of one server process, and a tenth of the requests hang up."""

import asyncio
from dataclasses import replace

import pytest
from benchmarks import load
from served import chat_engine, chat_graph, eventually, serving

from modelkiln.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as openai calls /v1/completions

CAPACITY = 1 << 16  # an answer without end outlasts its client, however loaded the machine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    limits = {"max_input_len": 200, "max_kv_cache_capacity": CAPACITY, "max_batch_size": 8}
    return chat_engine(tmp_path_factory.mktemp("load"), chat_graph(CAPACITY), **limits)


@pytest.fixture(scope="module")
def answers(folder):
    with Engine.load(folder, 1, prefix_cache=False) as engine:
        return {case: case.solo(engine) for case in load.cases(1000)}


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


def test_no_answer_is_wrong_mixed_or_lost(server, answers):
    assert len({answer.text for answer in answers.values()}) > 900  # so a swap would be seen
    verdicts = asyncio.run(load.run_load(f"{server.url}/v1", "tiny", answers, clients=32))
    assert verdicts == {"right": 900, "left": 100}
    eventually(lambda: server.metric("modelkiln_requests_total") >= 1000)  # the last may be unread
    for held in ("places_taken", "sequences_running", "sequences_waiting", "cache_pages_used"):
        server.wait_for(f"modelkiln_{held}", 0)
    ended = [server.metric("modelkiln_requests_total", status=code) for code in ("200", "499")]
    assert ended == [900, 100]
    assert server.metric("modelkiln_cached_tokens_total") > 0


def test_each_kind_of_fault_would_be_counted(server, answers):
    (a, first), (b, second), (c, third), (d, fourth) = list(answers.items())[:4]
    faulty = {a: second, b: first, c: replace(third, text="?"), replace(d, tokens=-1): fourth}
    verdicts = asyncio.run(load.run_load(f"{server.url}/v1", "tiny", faulty, clients=1))
    assert verdicts == {"mixed": 2, "wrong": 1, "lost": 1}
