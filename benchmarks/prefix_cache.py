"""Time to the first token after a long system prompt: the first time, and with another question."""

import argparse
import random
import statistics
import time

from benchmarks import decoding, kept_engines, method
from modelkiln.engine import Engine


def first_token(engine: Engine, prompt: list[int]) -> tuple[float, list[int]]:
    start = time.perf_counter()
    with engine.stream(prompt) as stream:
        piece = next(stream)
        return time.perf_counter() - start, piece.token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.epilog = "Example: python -m benchmarks.prefix_cache --model 135M"
    kept_engines.add_choice(parser)
    parser.add_argument("--system", type=int, default=1000, help="tokens that are repeated")
    parser.add_argument("--question", type=int, default=20, help="tokens that are new each time")
    parser.add_argument("--rounds", type=int, default=method.ROUNDS)
    options = parser.parse_args()
    folder = kept_engines.chosen(options)
    fresh = random.Random(0)
    seconds: dict[str, list[float]] = {"cache off": [], "first time": [], "repeated": []}
    with (
        Engine.load(folder, options.threads) as engine,
        Engine.load(folder, options.threads, prefix_cache=False) as without,
    ):
        for each in (engine, without):
            first_token(each, fresh.choices(method.ORDINARY_TOKENS, k=method.WARM_UP_PROMPT))
        for _ in range(options.rounds):
            system, first, second = (
                fresh.choices(method.ORDINARY_TOKENS, k=count)
                for count in (options.system, options.question, options.question)
            )
            runs = [(without, second), (engine, first), (engine, second)]
            found = [first_token(each, system + question) for each, question in runs]
            if found[0][1] != found[2][1]:
                raise SystemExit("The prefix cache changed a token.")
            for rounds, (taken, _) in zip(seconds.values(), found, strict=True):
                rounds.append(taken)
    print(f"{engine.mode} on {engine.runner}, {options.threads} threads, {options.rounds} rounds")
    print(f"{options.system:,} repeated tokens, and {options.question:,} new ones\n")
    print("| prompt | first token, ms | times sooner |\n| --- | --- | --- |")
    for name, rounds in seconds.items():
        sooner = decoding.ratio(seconds["cache off"], rounds)
        print(f"| {name} | {1000 * statistics.median(rounds):,.0f} | {sooner:.2f} |")


if __name__ == "__main__":
    main()
