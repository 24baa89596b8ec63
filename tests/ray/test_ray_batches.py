"""`generate --input-file --ray` against the same command without Ray."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

import pytest
from engine_adapter_files import name_modules, write_adapter
from engine_vision import Model, ask, noise
from PIL import Image
from ray_cluster import TIMEOUT, kill, until
from typer.testing import CliRunner

from modelkiln.contract.command import make_app
from modelkiln.contract.errors import ToolError
from modelkiln.engine import build
from modelkiln.engine.cluster.batches import _in_rounds
from modelkiln.engine.commands import COMMANDS


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("vision"), Model()
    name_modules(model.decoder)
    limits = {"max_input_len": 400, "max_kv_cache_capacity": 512, "max_batch_size": 2}
    return build(model.save(root / "bundle"), root / "engine", max_lora_rank=4, **limits)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def words(engine, *flags):
    files = ("--input-file", "in.jsonl", "--output-file", "out.jsonl")
    return list(map(str, ("generate", engine, *files, "--threads", 1, *flags)))


def here(engine, *flags):
    return CliRunner().invoke(make_app("", COMMANDS), words(engine, *flags), catch_exceptions=False)


@contextmanager
def on_ray(cluster, engine, *flags):
    command = [Path(sys.executable).with_name("modelkiln-engine"), *words(engine, *flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--ray", cluster.address], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def picture(name):
    messages = ask("IMAGE", "w1")
    messages[0]["content"][0] = {"type": "image", "image": name}
    return {"messages": messages}


def replace_held(make):
    make("next.png")
    Path("next.png").replace("held.png")


@contextmanager
def held(cluster, process):
    """Yields the node whose worker waits, within a block, for held.png to be written."""

    def writer():
        assert process.poll() is None, process.communicate()
        with suppress(OSError):  # until it has a reader
            return os.open("held.png", os.O_WRONLY | os.O_NONBLOCK)

    pipe = until(writer)
    try:
        # That worker has its copy of the first request's image.
        (node,) = [node for node in cluster.nodes if any(node.temp.glob("*/0-0.image"))]
        yield node
    finally:
        os.close(pipe)


def test_the_output_is_the_same_though_a_node_and_then_a_worker_die(cluster, engine):
    for node in cluster.nodes[1:]:
        cluster.lose(node)
    cluster.grow(1), cluster.grow(2)  # two full nodes, so the lost worker has nowhere to restart
    for seed, name in enumerate(("a", "default")):
        write_adapter(Path(name), seed)
    Image.fromarray(noise(8, 8)).save("good.png")
    Path("bad.png").write_text("no picture")
    rows = [{"messages": ask(f"w{n} w{n + 1}"), "lora_name": "a" * (n % 2)} for n in range(40)]
    rows[0], rows[20], rows[21] = picture("good.png"), picture("bad.png"), picture("a")
    rows[30], rows[1] = {"messages": ask("w1 " * 401)}, picture("held.png")
    write({"temperature": 0.9, "available_lora_weights": {"a": "a"}}, *rows)
    flags = ("--seed", 5, "--max-tokens", 12, "--adapter", "default")
    os.link("good.png", "held.png")
    local, expected = here(engine, *flags), Path("out.jsonl").read_text()
    responses = [json.loads(line) for line in expected.splitlines()]
    assert [one["request_idx"] for one in responses if "error" in one] == [20, 21, 30]
    assert len({one["output_text"] for one in responses}) == 37
    Path("out.jsonl").unlink()

    replace_held(os.mkfifo)
    with on_ray(cluster, engine, *flags) as process:
        with held(cluster, process) as node:
            assert cluster.sockets() == {"127.0.0.1"}
            replace_held(os.mkfifo)  # before the loss, after which the file is opened again
            cluster.lose(node)
        with held(cluster, process) as node:
            replace_held(partial(os.link, "good.png"))
            kill(node.processes("Answerer"))
        stdout, stderr = process.communicate(timeout=TIMEOUT)
    assert Path("out.jsonl").exists(), stderr
    assert Path("out.jsonl").read_text() == expected
    assert (process.returncode, stdout) == (local.exit_code, local.stdout) == (2, "out.jsonl\n")
    assert stderr.splitlines()[-1] == local.stderr.splitlines()[-1]
    assert stderr.startswith("Running on Ray: 2 workers, each with 1 CPU and ")
    assert stderr.count("requests again.") >= 2 and "Traceback" not in stderr
    copies = {path.name for path in cluster.cache.glob("shipped/*/*")}
    assert copies >= {"engine", "a", "default"}


@pytest.mark.slow
def test_an_engine_that_refuses_ends_the_job_with_its_own_error(cluster, engine, monkeypatch):
    cluster.grow(1)
    write({"messages": ask("w1")})
    monkeypatch.setenv("MODELKILN_RUNNER", "nonesuch")  # which the nodes were started without
    with on_ray(cluster, engine) as process:
        _, stderr = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 2 and not Path("out.jsonl").exists()
    assert stderr.splitlines()[-1] == here(engine).stderr.strip()
    assert "no runner called 'nonesuch'" in stderr


def test_an_unreachable_address_is_refused(engine):
    write({"messages": ask("w1")})
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # and never listens
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        result = here(engine, "--ray", address)
        assert "--profile traces one" in here(engine, "--ray", address, "--profile", "t").stderr
        assert "head node's own HOST:PORT" in here(engine, "--ray", f"ray://{address}").stderr
    assert result.exit_code == 2 and list(Path().iterdir()) == [Path("in.jsonl")]
    assert result.stderr.startswith(f"error: No Ray cluster answers at {address}: Connection ref")


@pytest.mark.parametrize("address", ["", "local", "127.0.0.1", ":6379", "127.0.0.1:x", "[::1"])
def test_a_malformed_address_is_refused(engine, address):
    write({"messages": ask("w1")})
    assert "--ray takes HOST:PORT" in here(engine, "--ray", address).stderr


def test_a_request_that_kills_every_worker_fails_alone():
    from ray.exceptions import RayError

    asked = []

    def run(missing, tolerant):
        asked.append(sorted(missing))
        yield from [{"request_idx": index} for index in (0, 0, 2) if index in missing]
        if not tolerant:
            raise RayError("Traceback:\nThe actor died.")

    *answered, failed = _in_rounds(run, dict.fromkeys(range(3)))
    assert answered == [{"request_idx": 0}, {"request_idx": 2}]
    assert asked == [[0, 1, 2], [1], [1], [1]]
    assert failed["request_idx"] == 1 and ": The actor died. " in failed["error"]
    with pytest.raises(ToolError, match="The actor died"):  # with no answer at all
        list(_in_rounds(run, {1: None}))


@pytest.mark.parametrize(("count", "killers"), [(2, {0}), (9, {0}), (3, {0, 2})])
def test_requests_behind_one_that_kills_its_worker_are_answered(count, killers):
    def run(missing, _tolerant):
        return ({"request_idx": at} for at in takewhile(lambda at: at not in killers, missing))

    responses = list(_in_rounds(run, dict.fromkeys(range(count))))
    assert sorted(one["request_idx"] for one in responses) == list(range(count))
    assert {one["request_idx"] for one in responses if "error" in one} == killers
