"""`serve --ray` through the openai client. The tests share one server, and the last stops it."""

import json
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import openai
import pytest
from engine_adapter_files import write_adapter
from engine_chats import user
from ray_cluster import kill
from served import ENGINE_COMMAND, TIMEOUT, chat_engine, chat_graph, eventually, serving

from modelkiln.contract.errors import InputError
from modelkiln.engine import Engine
from modelkiln.engine.server.command import ServeFlags, launch

KEY = "kiln"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
CAPACITY = 1 << 17  # an answer that fills it takes many minutes
RUNNING = "modelkiln_sequences_running"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_adapter(root / "tuned", 0)
    limits = {"max_input_len": 100, "max_kv_cache_capacity": CAPACITY, "max_batch_size": 1}
    return chat_engine(root, chat_graph(CAPACITY), max_lora_rank=4, **limits)


@pytest.fixture(scope="module")
def server(cluster, folder):
    cluster.grow(3)  # one is for a second server
    flags = ("--ray", cluster.address, "--replicas", 2, "--max-queue", 0, "--drain-timeout", 600)
    adapter = ("--adapter", f"tuned={folder.with_name('tuned')}")
    with serving(folder, *flags, *adapter, env={"MODELKILN_API_KEY": KEY}) as server:
        yield server


def ask(server, model="tiny", retries=100, **fields):
    """Serve's counts of requests lag, so a full replica may get one while another has room."""
    fields = {"max_tokens": 20, "seed": 1, "extra_body": {"ignore_eos": True}} | fields
    client = server.client.with_options(max_retries=retries)
    return client.chat.completions.create(model=model, messages=user("Hi"), **fields)


def text(server, model="tiny"):
    return ask(server, model).choices[0].message.content


def solo(folder, adapter=None):
    with Engine.load(folder, 1) as engine:
        if adapter:
            engine.load_adapter(adapter, folder.with_name(adapter))
        options = {"max_tokens": 20, "seed": 1, "temperature": 1, "ignore_eos": True}
        return engine.generate(user("Hi"), adapter=adapter, **options).text


@contextmanager
def endless(server):
    with ask(server, max_tokens=None, stream=True) as stream:
        next(stream), next(stream)
        yield stream


def idle(server):
    server.wait_for("modelkiln_places_taken", 0)
    server.wait_for("modelkiln_cache_pages_used", 0)


def refusal(cluster, folder, *flags):
    words = ["serve", folder, "--ray", cluster.address, "--quiet", *flags]
    command = [*ENGINE_COMMAND, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr, done
    return done.stderr


def test_flags_and_the_address_are_checked_before_an_engine_is_built():
    with pytest.raises(InputError, match="--client-timeout cannot be honoured with --ray"):
        ServeFlags(ray="auto", client_timeout=5, given=frozenset({"client_timeout"}))
    with pytest.raises(InputError, match="--ray takes HOST:PORT"):
        launch("tiny", ServeFlags(ray="local"), lambda _: pytest.fail("It began to build."))


def test_answers_are_the_librarys(server, folder):
    chunks = ask(server, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text(server) == streamed == solo(folder)
    assert text(server, "tuned") == solo(folder, "tuned") != streamed
    with pytest.raises(openai.BadRequestError, match="temperature"):
        ask(server, temperature=-1)


def test_all_but_health_needs_the_key(server, cluster):
    statuses = [server.request(path)[0] for path in ("/health", "/metrics", "/v1/models")]
    assert statuses == [200, 401, 401]
    assert cluster.sockets() == {"127.0.0.1"}


def test_replicas_fill_up_and_clients_that_leave_free_them(server):
    with endless(server), endless(server):  # each replica has one place
        assert server.metric(RUNNING) == 2
        _, _, scraped = server.request("/metrics", **AUTHORIZED)
        assert scraped.count(RUNNING.encode() + b'{replica="') == 2
        assert scraped.count(b"# TYPE " + RUNNING.encode()) == 1
        with pytest.raises(openai.RateLimitError) as full:
            ask(server, retries=0)
        assert (full.value.code, full.value.response.headers["Retry-After"]) == ("queue_full", "1")
    idle(server)
    left = server.metric("modelkiln_requests_total", status="499")
    with closing(HTTPConnection("127.0.0.1", server.port)) as early:  # leaves before any response
        body = json.dumps({"messages": user("Hi"), "ignore_eos": True})
        early.request("POST", "/v1/chat/completions", body, AUTHORIZED)
        server.wait_for(RUNNING, 1)
    idle(server)
    assert server.metric("modelkiln_requests_total", status="499") == left + 1


def test_sighup_loads_adapters_again_on_every_replica(server, folder):
    before = solo(folder, "tuned")
    write_adapter(folder.with_name("tuned"), 1)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: "Loaded the adapter tuned again" in server.log())
    assert {text(server, "tuned") for _ in range(8)} == {solo(folder, "tuned")} != {before}


def test_a_killed_replica_fails_its_stream_and_is_replaced(server, cluster, folder):
    with endless(server) as stream:
        replicas = cluster.processes("ServeReplica")
        assert len(replicas) == 2
        kill(replicas)
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            list(stream)  # a stream that merely ended would pass for a whole answer
    eventually(lambda: b"\nmodelkiln_replicas 2.0" in server.request("/metrics", **AUTHORIZED)[2])
    assert text(server, "tuned") == solo(folder, "tuned")
    # The command looks only now and then, so it may miss a quick recovery.
    eventually(lambda: server.log().count("is lost") == server.log().count("are running again"))


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(server, cluster, folder):
    assert "Another command serves modelkiln-tiny" in refusal(cluster, folder, "--name", "tiny")
    wrong = refusal(cluster, folder, "--port", server.port ^ 1)
    assert f"Give --host 127.0.0.1 --port {server.port}" in wrong
    failed = refusal(cluster, folder, "--port", 0, "--provider", "cpu")
    assert failed.startswith(f"error: {folder} runs on the native back end, which takes no prov")
    assert text(server) == solo(folder)


def test_a_second_server_leaves_the_first_alone(server, cluster, folder):
    flags = ("--ray", cluster.address, "--name", "a/b")
    with serving(folder, *flags, env={"MODELKILN_API_KEY": "other"}) as second:
        assert second.url == f"{server.url}/modelkiln-a-b"
        assert second.request("/health")[0] == 200
        assert text(second, "a/b") == text(server) == solo(folder)
        assert second.metric("modelkiln_replicas") == 1
    assert second.process.returncode == 0
    assert text(server) == solo(folder)


def test_sigterm_drains_and_leaves_nothing(server, cluster):
    with ExitStack() as stack:
        stream = stack.enter_context(endless(server))
        server.process.terminate()
        eventually(lambda: all(server.request("/health")[0] == 503 for _ in range(8)))
        made = sum(1 for _ in zip(range(200), stream, strict=False))
        assert made == 200 and server.process.poll() is None
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    assert server.process.wait(TIMEOUT) == 0
    eventually(lambda: not cluster.processes("ray::Serve") + cluster.processes("ray::Proxy"))
