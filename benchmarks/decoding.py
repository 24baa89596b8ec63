"""Timing decode in several of our own engines, in interleaved rounds."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks import method
from modelkiln.engine import Engine
from modelkiln.engine.streaming import Stream

Start = Callable[..., Stream]  # from a prompt and `max_tokens`


def arguments(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.epilog = f"Example: python -m benchmarks.{name} smol-q4 --rounds 3"
    parser.add_argument("bundle", type=Path, help="a bundle with a q4 graph")
    parser.add_argument("--threads", type=int, default=method.THREADS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=method.DECODE, help="to decode in a round")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with --threads 1"
    )
    return parser


def plain(engine: Engine, adapter: str | None = None) -> Start:
    return partial(engine.stream, ignore_eos=True, adapter=adapter)


def rates(starts: Mapping[str, Start], options: argparse.Namespace) -> dict[str, list[float]]:
    """Tokens a second in each round after a warm-up, for each way to start an answer."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    found: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(options.rounds + 1):
        prompt = random.sample(range(256), method.SHORT_PROMPT)
        for name in random.sample(list(starts), len(starts)):
            stream = starts[name](prompt, max_tokens=options.tokens + 1)
            next(stream)
            while stream.ready:  # forced tokens that came with the first
                next(stream)
            start = clock()
            tokens = sum(len(piece.token_ids) for piece in stream)
            found[name].append(tokens / (clock() - start))
    return {name: rounds[1:] for name, rounds in found.items()}


def print_against_first(heading: str, found: Mapping[str, list[float]]) -> None:
    print(f"| {heading} | tokens/s | ratio |\n| --- | --- | --- |")
    first = next(iter(found.values()))
    for name, rounds in found.items():
        print(f"| {name} | {statistics.median(rounds):.0f} | {ratio(rounds, first):.2f} |")


def ratio(rounds: list[float], baseline: list[float]) -> float:
    """The median of each round's own ratio, so that a drift in the machine's speed cancels."""
    return statistics.median(ours / theirs for ours, theirs in zip(rounds, baseline, strict=True))
