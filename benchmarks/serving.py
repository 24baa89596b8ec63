"""The server: one streaming client against the library, and then 32 clients at once."""

from __future__ import annotations

import argparse
import asyncio
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import decoding, kept_engines, method
from benchmarks.processes import environment, failure, modelkiln, say
from benchmarks.run import turns
from modelkiln.engine import Engine

if TYPE_CHECKING:
    import openai  # late, as it would take most of the time of --help

MODEL, LIBRARY = "bench", "library"
SERVERS = {"server": (), "server, an event for each token": ("--stream-interval", "0")}
HELD = ("modelkiln_places_taken", "modelkiln_sequences_running", "modelkiln_cache_pages_used")
MEMORY = "process_resident_memory_bytes"


@contextmanager
def serving(folder: Path, threads: int, *flags: str) -> Iterator[openai.OpenAI]:
    import openai

    named = ("--port", "0", "--name", MODEL, "--api-key", "unused", "--threads", str(threads))
    command = modelkiln("serve", folder, *named, *flags)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment()) as process,
    ):
        try:
            assert process.stdout is not None
            if not (url := process.stdout.readline().decode().strip()):
                raise failure(command, process.wait(), log)
            transport = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="unused", http_client=transport) as client:
                yield client
        finally:
            process.terminate()


def from_library(engine: Engine, messages: Any, tokens: int) -> tuple[str, int]:
    pieces = list(engine.stream(messages, max_tokens=tokens, ignore_eos=True))
    return "".join(piece.text for piece in pieces), sum(len(piece.token_ids) for piece in pieces)


def from_server(client: openai.OpenAI, messages: Any, tokens: int) -> tuple[str, int]:
    *events, last = client.chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    assert last.usage is not None
    text = "".join(event.choices[0].delta.content or "" for event in events)
    return text, last.usage.completion_tokens


def one_client(folder: Path, options: argparse.Namespace) -> None:
    """Timed from the call to its end, so the server pays for the request as well as the stream."""
    ways: dict[str, Callable[[Any, int], tuple[str, int]]] = {}
    with ExitStack() as stack:
        engine = stack.enter_context(Engine.load(folder, options.threads))
        ways[LIBRARY] = partial(from_library, engine)
        for name, flags in SERVERS.items():
            client = stack.enter_context(serving(folder, options.threads, *flags))
            ways[name] = partial(from_server, client)
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for number in range(options.rounds + 1):  # the first warms up
            messages = [{"role": "user", "content": f"Tell me story number {number}."}]
            answers = set()
            for name, way in turns(ways, number):
                start = time.perf_counter()
                answers.add(answer := way(messages, options.tokens))
                if number:
                    rates[name].append(answer[1] / (time.perf_counter() - start))
            if len(answers) != 1:
                raise SystemExit("The server's answer is not the library's.")
    print(f"{engine.mode} on {engine.runner}, {options.threads} threads, {options.rounds} rounds")
    print(f"One streaming client, {options.tokens:,} tokens an answer\n")
    print("| through | tokens/s | of the library's |\n| --- | --- | --- |")
    for name, rounds in rates.items():
        share = decoding.ratio(rounds, rates[LIBRARY])
        print(f"| {name} | {statistics.median(rounds):,.1f} | {share:.2f} |")


def metrics(client: openai.OpenAI) -> dict[str, float]:
    from prometheus_client.parser import text_string_to_metric_families

    text = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    families = text_string_to_metric_families(text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def many_clients(folder: Path, options: argparse.Namespace) -> None:
    from benchmarks import load

    say("Answering each request alone, in the library")
    with Engine.load(folder, options.threads, prefix_cache=False) as engine:
        answers = {case: case.solo(engine) for case in load.cases(options.requests)}
    with serving(folder, options.threads) as client:
        memory = {0: metrics(client)[MEMORY]}

        async def sample(ended: int) -> None:
            if ended % max(options.requests // 10, 1) == 0:
                memory[ended] = (await asyncio.to_thread(metrics, client))[MEMORY]

        url = str(client.base_url)
        verdicts = asyncio.run(load.run_load(url, MODEL, answers, options.clients, sample))
        deadline = time.monotonic() + 60
        while (held := any(map(metrics(client).get, HELD))) and time.monotonic() < deadline:
            time.sleep(0.1)
    print(f"\n{options.clients} clients, {options.requests:,} requests\n")
    print("| right | hung up | wrong | mixed | lost | slots and pages afterwards |")
    print("| --- " * 6 + "|")
    counts = [verdicts["right"], verdicts["left"]]
    faults = [verdicts["wrong"], verdicts["mixed"], verdicts["lost"]]
    print("|", " | ".join(map(str, counts + faults)), "| held |" if held else "| free |")
    print("\n| requests ended |", " | ".join(f"{ended:,}" for ended in sorted(memory)), "|")
    print("| --- " * (len(memory) + 1) + "|")
    print("| resident MB |", " | ".join(f"{memory[at] / 1e6:,.0f}" for at in sorted(memory)), "|")
    if held or any(faults):
        raise SystemExit("The server failed under load.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.epilog = "Example: python -m benchmarks.serving --model 135M --requests 200"
    kept_engines.add_choice(parser)
    parser.add_argument("--rounds", type=int, default=7, help="0 leaves the one client out")
    parser.add_argument("--tokens", type=int, default=256, help="of the one client's answers")
    parser.add_argument(
        "--requests", type=int, default=method.REQUESTS, help="0 leaves the load out"
    )
    parser.add_argument("--clients", type=int, default=method.CLIENTS)
    options = parser.parse_args()
    folder = kept_engines.chosen(options)
    if options.rounds:
        one_client(folder, options)
    if options.requests:
        many_clients(folder, options)


if __name__ == "__main__":
    main()
