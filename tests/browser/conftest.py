"""Headless Chromium, on pages that the chat example's server gives it over loopback."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/chat"
TIMEOUT_MS = 600_000  # turns a hang into a failure


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    program = next((path for name in names if name and (path := shutil.which(name))), None)
    assert program, "Chromium is not on PATH. Install it, or set CHROMIUM to its program."
    with sync_playwright() as playwright:
        # Without a GPU, this flag gives WebGPU a software adapter.
        flags = ["--enable-unsafe-webgpu"]
        with playwright.chromium.launch(executable_path=program, args=flags) as launched:
            yield launched


@pytest.fixture
def open_page(browser):
    """Opens `address` on a server of `bundle`. Afterwards, no request may have gone elsewhere."""
    node_modules = os.environ.get("NODE_MODULES", EXAMPLE / "node_modules")
    strays = []
    with ExitStack() as stack:

        def open_page(bundle, address=""):
            options = ["--port=0", "--node-modules", node_modules]
            command = [sys.executable, EXAMPLE / "serve.py", os.fspath(bundle), *options]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(server.terminate)
            origin = server.stdout.readline().decode().strip()
            assert origin, "The server did not start."
            context = stack.enter_context(browser.new_context())
            context.set_default_timeout(TIMEOUT_MS)
            context.route(
                lambda url: not url.startswith(origin),
                lambda route: (strays.append(route.request.url), route.abort()),
            )
            page = context.new_page()
            page.on("console", lambda message: print(message.text))
            page.goto(origin + address)
            return page

        yield open_page
    assert strays == []


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    from modelkiln.export import export
    from modelkiln.quantize import quantize

    bundle = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("smollm2"))
    for mode in ("q4", "q4f16"):
        quantize(bundle, bundle, mode)
    return bundle
