"""The key, web pages, images, the stated limits, and flags that are wrong."""

import base64
import io
import json
import os
import select
import socket
import subprocess

import numpy as np
import openai
import pytest
from engine_chats import user
from engine_vision import CONFIG, TEMPLATE, Model, ask, noise, tokenizer
from PIL import Image
from served import ENGINE_COMMAND, TIMEOUT, after, serving

from modelkiln.engine import Engine, build
from modelkiln.engine.server.settings import MAX_BODY_BYTES, MAX_CHOICES, MAX_JSON_VALUES

KEY, SITE, CHAT = "s3cret", "https://app.example", "/v1/chat/completions"
BEARER = {"Authorization": f"Bearer {KEY}"}
ASKED = {"messages": user("w1"), "max_tokens": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("safety")
    return build(Model().save(root / "bundle"), root / "engine")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(scope="module")
def locked(folder):
    with serving(folder, "--cors-origin", SITE, env={"MODELKILN_API_KEY": KEY}) as server:
        yield server


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def look(server, *urls, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = user([{"type": "text", "text": "w1 w2"}, *parts])
    return server.strict.chat.completions.create(
        model="tiny", messages=messages, max_tokens=8, temperature=0, **fields
    )


def refusal(server, *urls, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        look(server, *urls, **fields)
    return caught.value


def test_the_key_guards_everything_but_health(locked):
    assert locked.client.chat.completions.create(model="tiny", **ASKED).choices
    for wrong in ("s3cre", "s3cret1", "S3CRET"):
        with pytest.raises(openai.AuthenticationError) as caught:
            locked.client.with_options(api_key=wrong).models.list()
        assert caught.value.code == "invalid_api_key" and KEY not in caught.value.message
    for path in (CHAT, "/v1/completions", "/v1/models/tiny", "/metrics", "/health/../metrics"):
        assert locked.request(path)[0] == locked.request(path, ASKED)[0] == 401
    for header in (KEY, f"Basic {KEY}", "Bearer ", "Bearer é"):
        assert locked.request("/v1/models", Authorization=header)[0] == 401
    assert locked.request("/health")[0] == 200


def test_a_web_page_cannot_use_a_server_that_did_not_name_it(server):
    before = server.metric("modelkiln_requests_total")
    preflight = {"method": "OPTIONS", "Access-Control-Request-Method": "POST"}
    for status, headers, _ in [
        server.request(CHAT, Origin=SITE, **preflight),
        server.request(CHAT, ASKED, Origin=SITE, **{"Content-Type": "text/plain"}),
        server.request(CHAT, ASKED, Origin="null"),
        server.request(CHAT, ASKED, Host=f"rebound.example:{server.port}"),
        server.request("/v1/models", Host="localhost.example"),
        server.request("/v1/models", Host="host.docker.internal.example"),
    ]:
        assert status == 403 and "Access-Control-Allow-Origin" not in headers
    assert server.metric("modelkiln_requests_total") == before
    for host in ("localhost", "localhost:80", "[::1]:80", "a.localhost", "host.docker.internal:80"):
        assert server.request(CHAT, ASKED, Host=host)[0] == 200
    assert server.request("/docs")[0] == server.request("/openapi.json")[0] == 404


def test_cors_for_a_named_origin_and_any_host_with_a_key(locked):
    asks = {"Access-Control-Request-Method": "POST"}
    asks["Access-Control-Request-Headers"] = "authorization,x-stainless-lang"
    for status, headers, _ in [
        locked.request(CHAT, method="OPTIONS", Origin=SITE, **asks),
        locked.request(CHAT, ASKED | {"stream": True}, Origin=SITE, Host="proxy.example", **BEARER),
    ]:
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, SITE)
    assert locked.request(CHAT, ASKED, Origin=SITE)[0] == 401
    assert locked.request(CHAT, ASKED, Origin="https://other.example", **BEARER)[0] == 403


def test_two_images_under_one_text_and_photos_as_they_come(server, folder):
    pixels, exif = noise(8, 16), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    turned = encoded(Image.fromarray(pixels), "JPEG", exif=exif)
    alpha = np.where(noise(8, 16, seed=1)[..., :1] < 128, 0, 255).astype(np.uint8)
    cases = [
        (encoded(Image.fromarray(pixels)), pixels),
        (encoded(Image.fromarray(noise(8, 16, seed=2))), noise(8, 16, seed=2)),
        (turned, np.rot90(np.asarray(Image.open(io.BytesIO(turned))), -1)),
        (encoded(Image.fromarray(pixels[..., 0])), pixels[..., [0, 0, 0]]),
        (encoded(Image.fromarray(np.dstack([pixels, alpha]))), np.where(alpha, pixels, 255)),
    ]
    seen = set()
    with Engine.load(folder, threads=1, prefix_cache=False) as engine:
        for data, upright in cases * 2:
            cold = engine.generate(ask("w1 w2", upright.astype("u1")), max_tokens=8, logprobs=0)
            found = look(server, data_url(data), logprobs=True)
            scores = tuple(each.logprob for each in found.choices[0].logprobs.content)
            assert found.choices[0].message.content == cold.text
            assert scores == tuple(each.logprob for each in cold.logprobs)
            seen.add(scores)
    assert len(seen) == len(cases) and found.usage.prompt_tokens_details.cached_tokens


def test_no_request_reads_a_path_or_fetches_a_url(server, tmp_path):
    picture, schema, pipe = tmp_path / "a.png", tmp_path / "schema.json", tmp_path / "pipe"
    picture.write_bytes(encoded(Image.new("RGB", (8, 8))))
    schema.write_text('{"type": "boolean"}')
    os.mkfifo(pipe)  # opening it would hang the request
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in (str(picture), picture.as_uri(), str(pipe), remote, f"data:,{picture}"):
            assert refusal(server, url).param == "messages[0].content[1].image_url.url"
            native = {"messages": user([{"type": "image", "image": url}])}
            assert refusal(server, extra_body=native).param == "messages[0].content[0].type"
        assert refusal(server, data_url(bytes(picture))).param == "messages"
        for target in (remote, schema.as_uri(), pipe.as_uri()):
            wanted = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"$ref": target}},
            }
            assert refusal(server, response_format=wanted).param == "response_format"
        assert server.request(CHAT, ASKED | {"model": str(tmp_path)})[0] == 404
        assert refusal(server, extra_body={"adapter": str(tmp_path)}).param == "adapter"
        assert not select.select([listener], [], [], 0)[0]


def test_images_that_are_too_large_or_no_images(server):
    half = data_url(encoded(Image.new("1", (4200, 4200))))  # a few kilobytes
    error = refusal(server, half, half)
    assert (error.param, error.code) == ("messages", "image_too_large")
    assert "33,554,432" in error.message
    whole = encoded(Image.fromarray(noise(64, 64)))
    for data in (whole[:2000], encoded(Image.new("RGB", (8, 8)), "EPS"), b""):
        assert refusal(server, data_url(data)).param == "messages"
    assert refusal(server, "data:image/png;base64,é!").code == "invalid_base64"


def test_a_thin_image_is_not_called_a_long_context(tmp_path):
    """Clients answer context_length_exceeded by dropping turns of the chat."""
    files = {
        "config": CONFIG | {"model_type": "qwen2_vl", "vision_config": {}},
        "preprocessor_config": {"max_pixels": 3136},
        "tokenizer": tokenizer("<|image_pad|>"),
        "tokenizer_config": {"chat_template": TEMPLATE.replace("<image>", "<|image_pad|>")},
    }
    bundle = Model().save(tmp_path / "bundle", **files)
    with serving(build(bundle, tmp_path / "engine", max_input_len=3)) as server:
        thin, square = (data_url(encoded(Image.new("1", size))) for size in ((201, 1), (56, 56)))
        error = refusal(server, thin)
        assert error.code == "image_too_large" and "201 x 1" in error.message
        assert refusal(server, square).code == "context_length_exceeded"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused_before_its_end(server, chunked):
    size = MAX_BODY_BYTES + 1
    start = f"Content-Length: {size}\r\n\r\n"
    if chunked:
        start = f"Transfer-Encoding: chunked\r\n\r\n{2 * size:x}\r\n" + " " * size
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n{start}".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_the_other_limits(server):
    with pytest.raises(openai.APIStatusError, match=f"{MAX_BODY_BYTES:,}") as caught:
        look(server, "x" * MAX_BODY_BYTES)
    assert caught.value.status_code == 413
    assert server.request(CHAT, b"[" + b"[]," * MAX_JSON_VALUES + b"0]")[0] == 413
    assert refusal(server, n=MAX_CHOICES + 1).param == "n"
    assert len(look(server, n=MAX_CHOICES).choices) == MAX_CHOICES
    assert refusal(server, extra_body={"messages": user("w1") * 4097}).param == "messages"
    assert refusal(server, stop=["x"] * 33).param == "stop"
    error = refusal(server, extra_body={"messages": user("w1 " * 10**6)})
    assert error.code == "context_length_exceeded" and "characters" in error.message
    schema = json.loads('{"items": ' * 200 + "{}" + "}" * 200)
    deep = {"type": "json_schema", "json_schema": {"name": "deep", "schema": schema}}
    tools = [{"type": "function", "function": {"name": "deep", "parameters": schema}}]
    for name, value in [("response_format", deep), ("tools", tools)]:
        status, _, body = server.request(CHAT, ASKED | {name: value})
        error = json.loads(body)["error"]
        assert (status, error["param"]) == (400, name) and "64" in error["message"]


def fails(*arguments, command=ENGINE_COMMAND, **variables):
    env = {k: v for k, v in os.environ.items() if k != "MODELKILN_API_KEY"} | variables
    words = [*command, "serve", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, env=env, timeout=TIMEOUT)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "warned"),
    [(["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", KEY], False), ([], False)],
)
def test_a_warning_beyond_loopback_without_a_key(tmp_path, arguments, warned):
    """The port is taken and there is no engine, so nothing ever listens."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = fails(tmp_path, "--port", port, "--quiet", *arguments)
    assert f"error: Cannot listen on port {port}" in said
    assert said.startswith("warning: 0.0.0.0 can be reached") == warned


def test_wrong_flags_and_a_missing_extra_are_named(folder, tmp_path):
    assert "MODELKILN_API_KEY must be" in fails(folder, MODELKILN_API_KEY="")
    assert "NAME=FOLDER" in fails(folder, "--adapter", tmp_path)
    assert "--max-lora-rank" in fails(folder, "--port", 0, "--adapter", f"a={tmp_path}")
    assert "--cors-origin must be" in fails(folder, "--cors-origin", f"{SITE}/")
    assert "--replicas needs --ray" in fails(folder, "--replicas", 2)
    hidden = after("import sys; sys.modules['uvicorn'] = None")
    assert "`serve` extra" in fails(folder, command=hidden)
