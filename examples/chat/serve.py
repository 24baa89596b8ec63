"""Serve the chat page and one bundle, to this machine only."""

import argparse
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PAGE = Path(__file__).resolve().parent
BUNDLE_ROUTE = "/models/bundle/"


def make_server(bundle: Path, node_modules: Path, port: int) -> ThreadingHTTPServer:
    folders = {BUNDLE_ROUTE: bundle, "/node_modules/": node_modules, "": PAGE}

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path: str) -> str:
            route = next(route for route in folders if path.startswith(route))
            self.directory = str(folders[route])
            return super().translate_path(path.removeprefix(route))

        def end_headers(self) -> None:
            # Browsers give WebAssembly its threads only on a page that is isolated this way.
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

        def log_message(self, format: str, *args: object) -> None:
            """transformers.js asks for many optional files, and their 404s would alarm."""

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.epilog = "Example: python examples/chat/serve.py smol-web"
    parser.add_argument("bundle", type=Path, help="a folder from modelkiln export or quantize")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--node-modules", type=Path, default=PAGE / "node_modules")
    options = parser.parse_args()
    if not (options.bundle / "config.json").is_file():
        parser.error(f"{options.bundle} has no config.json. `modelkiln export` makes a bundle.")
    if not (options.node_modules / "@huggingface/transformers").is_dir():
        parser.error(f"transformers.js is missing. In {PAGE}, run: npm install --ignore-scripts")
    try:
        server = make_server(options.bundle, options.node_modules, options.port)
    except (OSError, OverflowError) as error:
        parser.error(f"Cannot listen on port {options.port}: {error}. Choose another with --port.")
    with server, suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
