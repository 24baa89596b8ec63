"""Decode speed with logprobs, a bias and a schema, against plain decoding."""

import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import decoding
from modelkiln.engine import Engine, build

_CHAT = [{"role": "user", "content": "List many cities, with their countries and populations."}]
_FIELDS = {
    "city": {"type": "string"},
    "country": {"type": "string"},
    "population": {"type": "integer"},
}
_CITY = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
# Longer than any round, so that no answer ends early.
_CITIES = {"type": "array", "items": _CITY, "minItems": 1000}
_PLAIN = {"ignore_eos": True}
_REQUESTS: dict[str, dict[str, Any]] = {
    "plain": _PLAIN,
    "logprobs=5": _PLAIN | {"logprobs": 5},
    "logit_bias": _PLAIN | {"logit_bias": {0: -1}},
    "a schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": _CITIES}}},
}


def main() -> None:
    options = decoding.arguments("structured", __doc__).parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    rates: dict[str, list[float]] = {name: [] for name in _REQUESTS}
    with tempfile.TemporaryDirectory() as folder:
        built = build(options.bundle, Path(folder) / "engine", mode="q4")
        with Engine.load(built, options.threads) as engine:
            for _ in range(options.rounds + 1):
                for name in random.sample(list(_REQUESTS), len(_REQUESTS)):
                    stream = engine.stream(_CHAT, max_tokens=options.tokens + 1, **_REQUESTS[name])
                    next(stream)
                    while stream.ready:  # forced tokens that came with the first
                        next(stream)
                    start = clock()
                    tokens = sum(len(piece.token_ids) for piece in stream)
                    rates[name].append(tokens / (clock() - start))
    print(f"q4 on {engine.runner}, {options.threads} threads\n")
    print("| request | tokens/s | ratio |\n| --- | --- | --- |")
    for name, (_, *rounds) in rates.items():  # after a warm-up
        share = decoding.ratio(rounds, rates["plain"][1:])
        print(f"| {name} | {statistics.median(rounds):.0f} | {share:.2f} |")


if __name__ == "__main__":
    main()
