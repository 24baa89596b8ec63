"""Decode speed with logprobs, a bias and a schema, against plain decoding."""

import tempfile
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


def _start(engine: Engine, request: dict[str, Any]) -> decoding.Start:
    """On the one chat, in place of the round's random prompt."""
    return lambda _, max_tokens: engine.stream(_CHAT, max_tokens=max_tokens, **request)


def main() -> None:
    options = decoding.arguments("structured", __doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        built = build(options.bundle, Path(folder) / "engine", mode="q4")
        with Engine.load(built, options.threads) as engine:
            starts = {name: _start(engine, request) for name, request in _REQUESTS.items()}
            rates = decoding.rates(starts, options)
    print(f"q4 on {engine.runner}, {options.threads} threads\n")
    decoding.print_against_first("request", rates)


if __name__ == "__main__":
    main()
