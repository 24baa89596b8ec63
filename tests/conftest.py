"""Fixtures of the end-to-end tests. They import late: tiers/ runs without most packages."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def modelkiln(tmp_path):
    from end_to_end import Modelkiln

    return Modelkiln(tmp_path)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from end_to_end import write_chat_model

    return write_chat_model(tmp_path_factory.mktemp("chat") / "tiny")


@pytest.fixture
def own_model(chat_model, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(chat_model, tmp_path / "my modèl")


@pytest.fixture(scope="session")
def chat_bundle(chat_model):
    from modelkiln.export import export

    return export(chat_model, chat_model.with_name("bundle")).path


@pytest.fixture(scope="session")
def chat_engine(chat_bundle):
    from modelkiln.engine import build

    return build(chat_bundle, chat_bundle.with_name("engine"), max_input_len=64)


class _NoSuchModel(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def empty_hub():
    """A Hub that has no models. `variables` point a command at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _NoSuchModel) as server:
        server.requests = []
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()
