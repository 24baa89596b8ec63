"""A real server process, and a small chat model for it."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import openai
import pytest
import tokenizers
from engine_graphs import Graph, decoder
from prometheus_client.parser import text_string_to_metric_families

from modelkiln.contract.onnx_weights import MODULE_KEY
from modelkiln.engine import build

TIMEOUT = 300  # turns a hang into a failure
ENGINE_COMMAND = [sys.executable, "-c", "from modelkiln.engine.commands import main; main()"]
# The client marks /v1/completions as deprecated.
COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
START, END = 256, 257
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\n"
    'Call one as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class _Named(Graph):
    """Its linears have the names that adapters know them by."""

    def model(self):
        model = super().model()
        for node in model.graph.node:
            node.metadata_props.add(key=MODULE_KEY, value=node.name)
        return model


def byte_tokenizer():
    """Token b is the byte b. Then come START and END."""
    plain = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in plain]
    vocabulary = {chr(b): b for b in plain} | {chr(256 + at): b for at, b in enumerate(others)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return backend


def chat_graph(positions=2048, **shape):
    return decoder(**{"vocabulary": END + 1, "positions": positions, "graph": _Named} | shape)


def chat_engine(folder, graph=None, **options):
    """A random Llama whose tokens are bytes, with a ChatML template. `options` are build's."""
    config = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    files = {"tokenizer": json.loads(byte_tokenizer().to_str()), "tokenizer_config": config}
    bundle = (graph or chat_graph()).save(folder / "bundle", **files)
    return build(bundle, folder / "engine", **options)


def after(code):
    """The engine's command, in a process that first runs `code`."""
    return [*ENGINE_COMMAND[:2], f"{code}\n{ENGINE_COMMAND[2]}"]


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


class Server:
    def __init__(self, process, url, log, key):
        self.process, self.url, self._log, self._key = process, url, log, key or "unused"
        self.port = urllib.parse.urlsplit(url).port

    @cached_property
    def client(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self._key,
            max_retries=0,
            timeout=TIMEOUT,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @cached_property
    def strict(self):
        """Checks responses against the client's models. Those forbid two nulls that OpenAI sends:
        the finish reason of a streamed completion's early chunks, and a prompt's first logprob.
        """
        return self.client.with_options(_extra_kwargs={"_strict_response_validation": True})

    def log(self):
        return self._log.read_text()

    def request(self, path, body=None, method=None, **headers):
        """For what the client will not send. Gives the status, the headers and the body."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(request, timeout=TIMEOUT)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def metric(self, name, **labels):
        """The sum of the samples that have those labels."""
        status, _, text = self.request("/metrics", Authorization=f"Bearer {self._key}")
        assert status == 200
        families = text_string_to_metric_families(text.decode())
        samples = [each for family in families for each in family.samples if each.name == name]
        assert samples or name == "modelkiln_requests_total", name
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_for(self, name, value, **labels):
        eventually(lambda: self.metric(name, **labels) == value)


@contextmanager
def serving(model, *arguments, command=ENGINE_COMMAND, env=None, threads=1, crashes=False):
    """Unless `arguments` say otherwise: any free port, one thread, and the name "tiny"."""
    usual = ["--port", 0, "--name", "tiny", *(["--threads", threads] if threads else [])]
    words = ["serve", model, *usual, *arguments]
    variables = {k: v for k, v in os.environ.items() if k != "MODELKILN_API_KEY"} | (env or {})
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        process = subprocess.Popen(
            [*command, *map(str, words)], env=variables, text=True, **streams
        )
        watchdog = threading.Timer(2 * TIMEOUT, process.kill)
        watchdog.start()
        server = None
        try:
            line = process.stdout.readline().strip()
            watchdog.cancel()
            assert line.endswith("/v1"), log.read_text()
            key = variables.get("MODELKILN_API_KEY")
            yield (server := Server(process, line.removesuffix("/v1"), log, key))
        finally:
            watchdog.cancel()
            if server is not None and "client" in vars(server):
                server.client.close()
            process.terminate()
            with process:
                try:
                    process.wait(TIMEOUT)
                finally:
                    process.kill()
        assert ("Traceback" in server.log()) == crashes, server.log()
