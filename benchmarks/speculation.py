"""Decode speed with each drafter, against plain decoding of the same answers in the same rounds."""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks import decoding, method
from benchmarks.acceptance import PROMPTS
from benchmarks.files import Files
from benchmarks.kept_engines import add_arguments, cached_engine
from benchmarks.processes import say
from benchmarks.run import turns
from modelkiln.engine import Completion, Engine

# The model, its mode and the drafter.
CASES = {
    "lookup": ("1.7B", "q8w", "lookup"),
    "draft": ("1.7B", "q8w", "135M"),
    "small-lookup": ("135M", "q4", "lookup"),
    "small-draft": ("135M", "q8w", "135M"),  # a drafter that costs half a step
    "eagle": ("135M", "q4", "eagle"),
}
COPY = """Rename this function to `cooling_hours`. Change nothing else, and give only the code.

```python
def hours(peak_celsius, wall_millimetres, room_celsius=20):
    if peak_celsius < room_celsius:
        raise ValueError("The kiln is already colder than the room.")
    degrees_per_hour = 900 / max(wall_millimetres, 6)
    return round((peak_celsius - room_celsius) / degrees_per_hour, 1)
```"""


def decode(engine: Engine, prompt: str, tokens: int) -> tuple[float, Completion]:
    """Tokens a second after the first."""
    stream = engine.stream([{"role": "user", "content": prompt}], max_tokens=tokens + 1)
    pieces = [next(stream)]
    start = time.perf_counter()
    pieces += stream
    return (len(pieces) - 1) / (time.perf_counter() - start), stream.completion(pieces)


def compare(engines: dict[str, Engine], kind: str, options: argparse.Namespace) -> list[str]:
    """A line of the table for each engine but the plain one."""
    rates: defaultdict[str, list[float]] = defaultdict(list)
    answers: defaultdict[str, list[Completion]] = defaultdict(list)
    for number in range(options.rounds):
        prompt = COPY if kind == "copy" else PROMPTS[number % len(PROMPTS)]
        for name, engine in turns(engines, number):
            rate, done = decode(engine, prompt, options.tokens)
            rates[name].append(rate)
            answers[name].append(done)
            say(f"{kind}: {name}: {rate:.1f} tokens/s, {done.acceptance}")
    plain, lines = rates.pop("plain"), []
    for name, rounds in rates.items():
        if answers[name] != answers["plain"]:
            raise SystemExit(f"{name} changed an answer.")
        tallies = [done.acceptance for done in answers[name] if done.acceptance]
        checks = sum(tally.verifications for tally in tallies)
        accepted = sum(tally.accepted for tally in tallies)
        cells = [
            f"{name} | {kind} | {statistics.median(plain):.1f}",
            f"{checks / sum(tally.steps for tally in tallies):.0%}",
            f"{1 + accepted / checks:.2f}" if checks else "",
            f"{decoding.ratio(rounds, plain):.2f}",
            f"{min(ours / theirs for ours, theirs in zip(rounds, plain, strict=True)):.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.epilog = "Example: python -m benchmarks.speculation --cases small-lookup"
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all that can run")
    parser.add_argument("--prompts", nargs="+", choices=["chat", "copy"], default=["chat", "copy"])
    parser.add_argument("--eagle-draft", type=Path, help="a draft checkpoint for SmolLM2-135M")
    parser.add_argument("--tree-size", type=int, help="default: sized from measurements")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=method.DECODE, help="to decode in a round")
    add_arguments(parser)
    options = parser.parse_args()
    cases = options.cases or [name for name in CASES if name != "eagle" or options.eagle_draft]
    if "eagle" in cases and not options.eagle_draft:
        parser.error("the case eagle needs --eagle-draft")

    files, lines = Files(options.work_dir), []
    groups: defaultdict[tuple[str, str], dict[str, tuple[Path, str | Path]]] = defaultdict(dict)
    for model, mode, drafter in map(CASES.__getitem__, cases):
        draft = options.eagle_draft if drafter == "eagle" else None
        speculation = cached_engine(files, drafter, "q4") if drafter in method.MODELS else drafter
        folder = cached_engine(files, model, mode, draft)
        groups[model, mode][f"{model} {mode} | {drafter}"] = (folder, speculation)
    for (model, mode), group in groups.items():
        with ExitStack() as stack:
            plain = Engine.load(cached_engine(files, model, mode), options.threads)
            engines = {"plain": stack.enter_context(plain)}
            for name, (folder, speculation) in group.items():
                settings = {"speculation": speculation, "tree_size": options.tree_size}
                engines[name] = stack.enter_context(
                    Engine.load(folder, options.threads, **settings)
                )
            for engine in engines.values():
                engine.generate([1], max_tokens=2)  # too short to teach it anything about guesses
            for kind in options.prompts:
                lines += compare(engines, kind, options)
    print(f"{plain.runner}, {options.threads} threads, greedy, {options.rounds} rounds\n")
    heads = ["model", "drafter", "prompts", "plain tokens/s", "steps that check guesses"]
    heads += ["tokens per verification", "speed-up, median", "worst round"]
    print(f"| {' | '.join(heads)} |", f"{'| --- ' * len(heads)}|", *lines, sep="\n")


if __name__ == "__main__":
    main()
