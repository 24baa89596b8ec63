"""Chats that a model writes by itself, both sides, as `modelkiln train-draft --text` reads them.

python -m benchmarks.draft_text ENGINE chats.jsonl --tokens 100000
"""

import argparse
import json
from itertools import count
from pathlib import Path

from modelkiln.engine import Engine

# SmolLM2's chat template, up to where the user's words begin.
OPENING = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n"
)
_ROUND = 256
_QUESTION_TOKENS, _ANSWER_TOKENS = 64, 224


def write_chats(engine: Engine, path: Path, tokens: int, opening: str) -> None:
    seeds, asked = count(), set()
    with path.open("x", encoding="utf-8") as file:
        while tokens > 0:
            streams = [
                engine.stream(
                    opening, max_tokens=_QUESTION_TOKENS, temperature=1, min_p=0.005, seed=seed
                )
                for seed in (next(seeds) for _ in range(_ROUND))
            ]
            chats = []
            for pieces in map(list, streams):
                question = "".join(piece.text for piece in pieces).strip()
                if pieces[-1].finish_reason == "stop" and question and question not in asked:
                    asked.add(question)
                    chats.append([{"role": "user", "content": question}])
                    tokens -= len(pieces)
            streams = [
                engine.stream(chat, max_tokens=_ANSWER_TOKENS, temperature=0.6, seed=next(seeds))
                for chat in chats
            ]
            for chat, pieces in zip(chats, map(list, streams), strict=True):
                answer = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
                print(json.dumps({"messages": [*chat, answer]}), file=file, flush=True)
                tokens -= len(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.epilog = "Example: python -m benchmarks.draft_text engine chats.jsonl --tokens 100000"
    parser.add_argument("engine", type=Path, help="best built with --max-batch-size 64")
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--opening", default=OPENING, help="the template up to the user's words")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with Engine.load(arguments.engine, arguments.threads) as engine:
        write_chats(engine, arguments.output, arguments.tokens, arguments.opening)


if __name__ == "__main__":
    main()
