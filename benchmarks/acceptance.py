"""Tokens per step and per verification of each drafter, from the same tree size. It times nothing.

python -m benchmarks.acceptance ENGINE chats.jsonl

The engine has an EAGLE draft, and the bigram drafter learns from the chats that it was trained on.
"""

import argparse
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from modelkiln.engine import Completion, Engine
from modelkiln.engine.speculation.drafter import ROOT, Budget, Drafter, Node, States
from modelkiln.engine.text.tokenizer import Tokenizer

# Model-written for this benchmark, apart from any training text.
PROMPTS = (
    "Why does a kiln have to cool slowly?",
    "Draft a note to my neighbour about her goat, which keeps eating my roses.",
    "Pretend you are a lighthouse keeper in 1890. How was your night?",
    "tides - moon or sun, which matters more",
    "Write a limerick about a forgetful beekeeper.",
    "A train leaves at 9:40 and arrives at 13:05. How long is the trip?",
    "Bash: rename every .jpeg in a folder to .jpg",
    "Make this sound friendlier: Your invoice is overdue. Pay by Friday.",
    "Cello or clarinet for an adult beginner? Pick one and defend it.",
    "My sourdough starter smells of nail polish. Is it dead?",
    "Plan two rainy days in Bergen with a toddler.",
    "True or false, with a reason: octopuses have three hearts.",
    "Give a toast for my aunt, who is retiring after 30 years as a ferry captain.",
    "I lost at chess again and I'm fed up.",
    "Tell a bedtime story in which a snail delivers the mail.",
    "Offside in football, for someone who has never watched a match.",
)
_COLUMNS = ("tree size", "drafter", "per step", "per verification", "steps verified", "mean tree")
_UNSEEN = 0.1  # of each token's followers, the share that is taken from all tokens' frequencies


class Bigrams:
    """The likeliest tree, were each token to depend on the one before alone."""

    name, wants_states, cost = "bigram", False, 0.0

    def __init__(self, texts: list[list[int]]) -> None:
        self._pairs: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for text in texts:
            for first, second in pairwise(text):
                self._pairs[first][second] += 1
        counts = Counter(token for text in texts for token in text)
        self._common = {t: _UNSEEN * n / counts.total() for t, n in counts.most_common(64)}
        self._followers: dict[int, list[tuple[int, float]]] = {}
        self._tokens: Sequence[int] = ()

    def begin(self, tokens: Sequence[int], states: States) -> "Bigrams":
        self._tokens = tokens  # the benchmark runs one sequence at a time
        return self

    def propose(self, budget: Budget) -> list[Node]:
        nodes: list[Node] = []
        heap = [(-share, token, ROOT, 1) for token, share in self._after(self._tokens[-1])]
        heapq.heapify(heap)
        while heap and len(nodes) < budget.nodes:
            chance, token, parent, depth = heapq.heappop(heap)
            for follower, share in self._after(token) if depth < budget.depth else ():
                heapq.heappush(heap, (chance * share, follower, len(nodes), depth + 1))
            nodes.append(Node(token, parent, -chance))
        return nodes

    def end(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _after(self, token: int) -> list[tuple[int, float]]:
        if token not in self._followers:
            shares, seen = dict(self._common), self._pairs[token]
            weight = (1 - _UNSEEN) / (seen.total() + 1)
            for follower, count in seen.items():
                shares[follower] = shares.get(follower, 0) + weight * count
            self._followers[token] = heapq.nlargest(64, shares.items(), key=lambda pair: pair[1])
        return self._followers[token]


def read_chats(engine: Path, path: Path) -> list[list[int]]:
    tokenizer = Tokenizer.load(engine)
    assert tokenizer is not None
    lines = path.read_text(encoding="utf-8").splitlines()
    return [tokenizer.encode_chat(json.loads(line)["messages"]) for line in lines]


def figures(answers: list[Completion]) -> str:
    """Only a step that has a guess is a verification, so that rate favours a drafter with few."""
    counts = [done.acceptance for done in answers if done.acceptance]
    accepted, drafted = sum(c.accepted for c in counts), sum(c.drafted for c in counts)
    steps, checks = sum(c.steps for c in counts), sum(c.verifications for c in counts)
    rates = f"{1 + accepted / steps:.2f} | {1 + accepted / checks:.2f}"
    return f"{rates} | {checks / steps:.0%} | {1 + drafted / checks:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.epilog = "Example: python -m benchmarks.acceptance engine chats.jsonl"
    parser.add_argument("engine", type=Path)
    parser.add_argument("text", type=Path, help="the draft's training chats")
    parser.add_argument("--tree-sizes", type=int, nargs="+", default=[4, 16, 60])
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    bigrams = Bigrams(read_chats(arguments.engine, arguments.text))
    drafters: dict[str, str | Drafter] = {"EAGLE-3": "eagle", "lookup": "lookup", "bigram": bigrams}

    def answer(speculation: str | Drafter, size: int | None) -> list[Completion]:
        with Engine.load(
            arguments.engine, arguments.threads, speculation=speculation, tree_size=size
        ) as engine:
            chats = ([{"role": "user", "content": prompt}] for prompt in PROMPTS)
            return [
                engine.generate(c, max_tokens=arguments.max_tokens, temperature=0) for c in chats
            ]

    plain = [done.token_ids for done in answer("none", None)]
    print(f"{len(PROMPTS)} prompts, {sum(map(len, plain)):,} tokens, greedy\n")
    print(f"| {' | '.join(_COLUMNS)} |\n{'| --- ' * len(_COLUMNS)}|", flush=True)
    for size in arguments.tree_sizes:
        for name, drafter in drafters.items():
            answers = answer(drafter, size)
            if [done.token_ids for done in answers] != plain:
                raise SystemExit(f"{name} changed an answer at tree size {size}.")
            print(f"| {size} | {name} | {figures(answers)} |", flush=True)


if __name__ == "__main__":
    main()
