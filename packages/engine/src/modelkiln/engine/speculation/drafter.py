"""What the verifier asks of a drafter. A wrong guess costs time, and never changes the answer.

Every call comes from the thread that runs the engine's step, one at a time.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

ROOT = -1

# The base's tapped hidden states at positions [start, end), a line for each. They exist for every
# token but the last, whether it was prefilled, accepted or found in the prefix cache.
States = Callable[[int, int], "npt.NDArray[np.float32]"]


class Node(NamedTuple):
    """A guess. A tree is a list of them, likeliest first, so that each prefix is a tree too."""

    token: int
    parent: int  # an earlier node's place in the list, or ROOT for the sequence's last token
    chance: float  # that the whole path to here is right; at most the parent's


class Budget(NamedTuple):
    nodes: int  # the most to return
    depth: int  # the longest path
    chance: float  # a less likely node will not be checked, so is not worth finding; 0 if forced


class Draft(Protocol):
    """A drafter's work on one sequence."""

    def propose(self, budget: Budget) -> list[Node]:
        """Guess what follows. Any number of tokens may have come since the last call."""

    def end(self) -> None:
        """The sequence is over."""


@runtime_checkable
class Drafter(Protocol):
    name: str
    wants_states: bool
    cost: float  # of one row, as a share of the base's: a first guess, before any is timed

    def begin(self, tokens: Sequence[int], states: States) -> Draft:
        """`tokens` is the prompt and the answer so far, and grows in place.

        At most the engine's max_batch_size drafts are open at once.
        """

    def close(self) -> None: ...
