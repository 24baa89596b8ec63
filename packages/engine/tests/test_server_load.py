"""A full server, clients that leave or stall, and signals."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import openai
import pytest
from served import COMPLETIONS, TIMEOUT, after, chat_engine, chat_graph, eventually, serving

from modelkiln.engine import Engine

pytestmark = COMPLETIONS

CONTEXT = 1 << 18  # filling it would take minutes, so an answer with no limit holds its slot
ENDLESS = {"prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True}
RUNNING, WAITING = "modelkiln_sequences_running", "modelkiln_sequences_waiting"
PLACES, REQUESTS = "modelkiln_places_taken", "modelkiln_requests_total"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    limits = {"max_batch_size": 2, "max_kv_cache_capacity": CONTEXT}
    return chat_engine(tmp_path_factory.mktemp("load"), chat_graph(CONTEXT, layers=1), **limits)


@pytest.fixture(scope="module")
def expected(folder):
    with Engine.load(folder, threads=1) as engine:
        return engine.generate("Hi", max_tokens=200, ignore_eos=True).text


@pytest.fixture(scope="module")
def shared(folder):
    with serving(folder, "--max-queue", 2, "--stream-interval", 10) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    for name in (PLACES, RUNNING, WAITING, "modelkiln_cache_pages_used"):
        shared.wait_for(name, 0)


def ask(server, **fields):
    usual = {"prompt": "Hi", "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    stream = fields.pop("stream", False)
    return server.client.completions.create(
        model="tiny", prompt="", stream=stream, extra_body=usual | fields
    )


def send(server, fields, withheld=0):
    """A connection that has asked, and reads nothing."""
    body, connection = json.dumps(fields).encode(), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(TIMEOUT)
    connection.connect(("127.0.0.1", server.port))
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body[: len(body) - withheld])
    return connection


def test_a_full_queue_answers_429_and_the_queued_get_their_turn(server, expected):
    with ThreadPoolExecutor(2) as pool, ask(server, **ENDLESS, n=2, stream=True) as holder:
        first = pool.submit(ask, server)
        server.wait_for(RUNNING, 2)
        server.wait_for(WAITING, 1)
        with pytest.raises(openai.RateLimitError):  # one place is left, and it needs two
            ask(server, n=2)
        second = pool.submit(ask, server)
        server.wait_for(WAITING, 2)
        with pytest.raises(openai.RateLimitError) as caught:
            ask(server, stream=True)
        assert caught.value.response.headers["Retry-After"] == "1"
        assert caught.value.code == "queue_full" and server.request("/health")[0] == 200
        holder.close()
        assert [each.result().choices[0].text for each in (first, second)] == [expected] * 2


def test_a_request_that_could_never_fit_is_not_told_to_retry(server):
    for fields, param in [({"n": 5}, "n"), ({"prompt": ["Hi"] * 5}, "prompt")]:
        with pytest.raises(openai.BadRequestError, match="--max-queue") as caught:
            ask(server, **fields)
        assert caught.value.param == param


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_queued_or_generating_frees_its_place(server, stream, expected):
    left = server.metric(REQUESTS, status="499")
    with ExitStack() as stack:
        running = stack.enter_context(send(server, ENDLESS | {"n": 2, "stream": stream}))
        server.wait_for(RUNNING, 2)
        with send(server, ENDLESS | {"stream": stream}):
            server.wait_for(WAITING, 1)
        server.wait_for(PLACES, 2)
        assert (server.metric(RUNNING), server.metric(WAITING)) == (2, 0)
        eventually(lambda: server.metric("modelkiln_cache_pages_used") >= 2)
        running.close()
    server.wait_for(REQUESTS, left + 2, status="499")
    made = server.metric("modelkiln_generated_tokens_total")
    server.wait_for(RUNNING, 0)
    assert server.metric("modelkiln_generated_tokens_total") <= made + 2  # the step under way
    assert server.metric("modelkiln_cache_pages_used") == 0
    assert ask(server).choices[0].text == expected


def test_a_client_that_leaves_halfway_through_its_body(server):
    with send(server, ENDLESS, withheld=5):
        server.wait_for(PLACES, 1)


def test_quick_tokens_are_joined_into_fewer_events(server, expected):
    texts = [chunk.choices[0].text for chunk in ask(server, stream=True)]
    assert "".join(texts) == expected and len(texts) < 10


def ask_in_one_write(server):
    """The openai client writes the body after the headers, and a pause there would be a stall."""
    fields = {"prompt": "Hi", "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    with send(server, fields) as connection, HTTPResponse(connection) as response:
        response.begin()
        return json.load(response)["choices"][0]["text"]


def test_a_stalled_client_holds_up_no_other_and_is_dropped(folder, expected):
    with serving(folder, "--client-timeout", 1) as server:
        with send(server, ENDLESS | {"stream": True, "logprobs": 20}):
            eventually(lambda: server.metric("modelkiln_generated_tokens_total"))

            def dropped():
                assert ask_in_one_write(server) == expected
                return server.metric(REQUESTS, status="499")

            eventually(dropped)
            server.wait_for(RUNNING, 0)
        with send(server, ENDLESS, withheld=5) as slow:
            assert slow.recv(12) == b"HTTP/1.1 408"
        server.wait_for(PLACES, 0)


def refuses_connections(server):
    """Asks once the drain has begun, as asyncio may log a connection that it takes just then."""
    if "Finishing the requests in progress" not in server.log():
        return False
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_lets_running_and_queued_requests_finish(folder, expected):
    with serving(folder, "--drain-timeout", TIMEOUT) as server, ThreadPoolExecutor(1) as pool:
        with ask(server, **ENDLESS, n=2, stream=True) as holder:
            whole, streamed = pool.submit(ask, server), ask(server, stream=True)
            server.wait_for(RUNNING, 2)
            server.wait_for(WAITING, 2)
            server.process.terminate()
            eventually(lambda: refuses_connections(server))
            assert next(holder).choices[0].finish_reason is None
        assert whole.result().choices[0].text == expected
        assert "".join(chunk.choices[0].text for chunk in streamed) == expected
        assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize("by", ["the timeout", "a second signal"])
def test_a_drain_that_is_cut_short_tells_each_client(folder, by):
    seconds = 0.2 if by == "the timeout" else 2 * TIMEOUT
    with serving(folder, "--drain-timeout", seconds) as server, ThreadPoolExecutor(1) as pool:
        stream = ask(server, **ENDLESS, n=2, stream=True)
        queued = pool.submit(ask, server)
        server.wait_for(RUNNING, 2)
        server.wait_for(WAITING, 1)
        server.process.send_signal(signal.SIGINT)
        if by == "a second signal":
            eventually(lambda: refuses_connections(server))
            server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert queued.exception().status_code == 503
        assert server.process.wait(TIMEOUT) == 0


BREAKS_AT_SIGUSR1 = """
import signal
from modelkiln.engine.driving import Driver
signal.signal(signal.SIGUSR1, lambda *_: setattr(Driver, "step", lambda _: 1 / 0))
"""


def test_a_crash_of_the_decoding_thread_tells_each_client_and_stops_the_server(folder):
    crashing = serving(folder, command=after(BREAKS_AT_SIGUSR1), crashes=True)
    with ThreadPoolExecutor(2) as pool, crashing as server:
        stream, whole = ask(server, **ENDLESS, stream=True), pool.submit(ask, server, **ENDLESS)
        server.wait_for(RUNNING, 2)
        queued = pool.submit(ask, server)
        server.wait_for(WAITING, 1)
        server.process.send_signal(signal.SIGUSR1)
        with pytest.raises(openai.APIError, match="The engine failed"):
            list(stream)
        assert whole.exception().status_code == queued.exception().status_code == 500
        assert server.process.wait(TIMEOUT) == 2
        assert "ZeroDivisionError" in server.log() and "the server has stopped" in server.log()
