"""One request, as the scheduler sees it."""

import os
from array import array
from collections import deque
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from modelkiln.engine.options import Options
from modelkiln.engine.results import Acceptance, FinishReason
from modelkiln.engine.runners import abi

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    from modelkiln.engine.lora.registry import Adapter

Position = tuple[int, int, int]  # on the three rotary axes
Scores = list[tuple[int, float]]  # a token and its logprob, then the likeliest and theirs


@dataclass(frozen=True)
class ImageRows:
    """How a prompt with images differs from its token ids."""

    embeddings: Mapping[int, memoryview]  # fp32 bytes, by the place of the token that they replace
    positions: list[Position]  # of each token of the prompt, and of the answer's first

    def position(self, at: int) -> Position:
        beyond = at + 1 - len(self.positions)
        return self.positions[at] if beyond <= 0 else (self.positions[-1][0] + beyond,) * 3


class Sequence:
    """Tokens on their way through the cache."""

    shares = False  # whether it uses the prefix cache

    def __init__(self, prompt: list[int]) -> None:
        self.tokens = list(prompt)
        self.prompt_tokens = len(prompt)
        self.adapter: Adapter | None = None
        self.images: ImageRows | None = None
        self.cached = 0  # tokens whose keys and values are in `pages`
        self.offset = 0  # that their rotary positions have; see Plan.long_rope_after
        self.pages = array("i")
        self.names: list[bytes] = []  # of its first pages, in the prefix cache
        self.reused = 0  # tokens of the prompt that it found there
        self.done = False  # may be set without the scheduler's lock, to cancel
        self.error: Exception | None = None

    def first_scored(self) -> int | None:
        """The position from which it still wants the logits of its rows, if it wants any."""
        return None

    def score(self, start: int, logits: "npt.NDArray[np.float32]") -> None:
        """Take the logits of the rows from `start`. After an interrupt, some may come again."""


class Scoring(Sequence):
    """Wants the logits of every token, written to the matrix `out`."""

    def __init__(self, prompt: list[int], out: "npt.NDArray[np.float32]") -> None:
        super().__init__(prompt)
        self._out = out

    def first_scored(self) -> int:
        return 0

    def score(self, start: int, logits: "npt.NDArray[np.float32]") -> None:
        self._out[start : start + len(logits)] = logits


class Generation(Sequence):
    """Wants one token after another."""

    shares = True

    def __init__(self, prompt: list[int], options: Options, ends: Set[int], capacity: int) -> None:
        super().__init__(prompt)
        self.unread: deque[tuple[int, FinishReason | None]] = deque()
        self._ends = frozenset() if options.ignore_eos else ends
        most = capacity if options.max_tokens is None else int(options.max_tokens)
        self.last = min(capacity, len(prompt) + most)
        self.scores: dict[int, Scores] = {}  # of unread tokens, by their place in the answer
        self.prompt_scores: list[Scores] = []  # from the second token on
        self.acceptance: Acceptance | None = None
        seed = int.from_bytes(os.urandom(8)) if options.seed is None else int(options.seed)
        self._seed = seed % 2**64
        self._settings = (
            options.temperature,
            options.top_p,
            options.min_p,
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
            options.top_k,
        )
        # For penalties: pairs of a token and the times it was generated, and where each pair is.
        self._seen = array("i")
        self._places: dict[int, int] | None = {} if options.penalised else None
        for token in prompt if options.penalised else ():
            self._count(token, 0)

    def sampler(self, indices: "array[int]") -> bytes:
        """The record for the next token. Adds what it refers to onto the step's `indices`."""
        start = len(indices)
        indices += self._seen
        return abi.SAMPLER.pack(
            self._seed, len(self.tokens), *self._settings, start, len(self._seen) // 2
        )

    def sampler_after(self, guesses: tuple[int, ...], indices: "array[int]") -> bytes:
        """The record that `sampler` would give once these tokens were accepted."""
        start = len(indices)
        if self._places is not None:
            indices += self._seen
            added: dict[int, int] = {}
            for token in guesses:
                place = self._places.get(token, added.get(token))
                if place is None:
                    place = added[token] = len(indices) - start
                    indices.extend((token, 0))
                indices[start + place + 1] += 1
        counter, seen = len(self.tokens) + len(guesses), (len(indices) - start) // 2
        return abi.SAMPLER.pack(self._seed, counter, *self._settings, start, seen)

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        if self._places is not None:
            self._count(token, 1)
        if token in self._ends:
            self._finish(token, "stop")
        elif len(self.tokens) >= self.last:
            self._finish(token, "length")
        else:
            self.unread.append((token, None))

    def _finish(self, token: int, reason: FinishReason) -> None:
        self.unread.append((token, reason))
        self.done = True

    def _count(self, token: int, times: int) -> None:
        assert self._places is not None
        if token not in self._places:
            self._places[token] = len(self._seen)
            self._seen.extend((token, 0))
        self._seen[self._places[token] + 1] += times
