"""One driver per engine. All do the same work through their engine's leanest interface."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt


class Driver(Protocol):
    """Greedy decoding of one sequence, which no end-of-text token stops."""

    description: str  # the version and settings, for the results

    def reset(self, length: int) -> None:
        """Empty the cache, and get ready for `length` tokens in all. Never timed."""

    def prefill(self, prompt: Sequence[int]) -> int:
        """Read the prompt, and choose the token after it."""

    def step(self) -> int:
        """Run the model on the last token chosen, and choose the next."""


class Scorer(Protocol):
    def scored_logits(self, window: Sequence[int]) -> npt.NDArray[np.float32]:
        """The logits [SCORED, vocabulary] of the window's last rows, from an empty cache."""
