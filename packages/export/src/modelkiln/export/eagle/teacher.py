"""The base model's hidden states over the training text, computed once and kept on disk."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelkiln.contract import progress

# Chats open alike, with a system prompt. That part is computed once, and kept for one text in this
# many: enough for the head to know it.
_OPENING_EVERY = 8


@dataclass(frozen=True)
class Lessons:
    """All the texts end to end, a line for each token."""

    tokens: Tensor
    follows: Tensor  # whether the token comes after the line before it, in one text
    states: Tensor  # bf16 [tokens, 4H]: the three taps, then the state that lm_head reads


def teach(model: Any, texts: list[list[int]], layers: Sequence[int], path: Path) -> Lessons:
    """`model` must need no gradients. Goes on from whatever an interrupted run left in `path`."""
    most = min(map(len, texts)) - 1
    shared = next((at for at in range(most) if len({text[at] for text in texts}) > 1), most)
    kept = [text[shared if n % _OPENING_EVERY else 0 :] for n, text in enumerate(texts)]
    total, width = sum(map(len, kept)), 4 * model.config.hidden_size
    line_bytes = width * torch.bfloat16.itemsize
    lines, done = (path.stat().st_size // line_bytes if path.exists() else 0), 0
    start = 0
    while done < len(kept) and start + len(kept[done]) <= lines:
        start, done = start + len(kept[done]), done + 1
    if done < len(kept):
        title = f"Reading {total:,} tokens with the base model ({total * line_bytes / 1e6:,.0f} MB)"
        with progress.stage(title, total) as advance, path.open("ab") as file:
            file.truncate(start * line_bytes)
            advance(start)
            read = _states(model, texts[done:], shared, layers)
            for text, states in zip(kept[done:], read, strict=True):
                file.write(states[-len(text) :].bfloat16().view(torch.uint8).numpy().data)
                advance(len(text))
    return Lessons(
        torch.tensor([token for text in kept for token in text]),
        torch.cat([torch.arange(len(text)) > 0 for text in kept]),
        torch.from_file(str(path), size=total * width, dtype=torch.bfloat16).view(total, width),
    )


def _states(
    model: Any, texts: list[list[int]], shared: int, layers: Sequence[int]
) -> Iterator[Tensor]:
    # transformers renamed the argument during version 5.
    renamed = "cache" in inspect.signature(model.base_model.forward).parameters
    keyword = "cache" if renamed else "past_key_values"

    def read(ids: list[int], cache: Any) -> tuple[Tensor, Any]:
        found = model.base_model(
            torch.tensor([ids]),
            use_cache=True,
            output_hidden_states=True,
            **{keyword: cache},
        )
        taps = [found.hidden_states[layer] for layer in layers]
        return torch.cat([*taps, found.last_hidden_state], -1)[0], getattr(found, keyword)

    opening, cache = read(texts[0][:shared], None) if shared else (None, None)
    for text in texts:
        states, _ = read(text[shared:], copy.deepcopy(cache))
        yield states if opening is None else torch.cat([opening, states])
