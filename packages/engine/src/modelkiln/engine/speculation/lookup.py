"""Prompt lookup: where the text's last tokens have come before, guess what followed them then."""

import sys
from collections.abc import Sequence

from modelkiln.engine.speculation.drafter import ROOT, Budget, Node, States
from modelkiln.engine.speculation.trees import likeliest

_MATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the lengths that are looked for
_PLACES = 4  # of each length, the latest


class PromptLookup:
    name = "lookup"
    wants_states = False
    cost = 0.0

    def begin(self, tokens: Sequence[int], states: States) -> "_Search":
        return _Search(tokens)

    def close(self) -> None:
        pass


class _Search:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._text = ""  # a character for each token: str.rfind is faster than keeping an index

    def propose(self, budget: Budget) -> list[Node]:
        tokens = self._tokens
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        nodes: list[Node] = []
        children: dict[tuple[int, int], int] = {}
        left = {ROOT: 1.0}  # of each node's chance, what its children have not taken
        for end, matched in self._earlier():
            parent = ROOT
            for depth in range(min(budget.depth, budget.nodes)):
                token = tokens[end + depth % (len(tokens) - end)]  # a loop goes round again
                if (parent, token) not in children:
                    if parent != ROOT and nodes[parent].chance < budget.chance:
                        break
                    chance = left[parent] * _going_on(matched + depth)
                    left[parent] -= chance
                    left[len(nodes)], children[parent, token] = chance, len(nodes)
                    nodes.append(Node(token, parent, chance))
                parent = children[parent, token]
        return likeliest(nodes, budget.nodes)

    def end(self) -> None:
        pass

    def _earlier(self) -> list[tuple[int, int]]:
        """Where a copy of the text's end ends, and its length. Longest first, then latest."""
        text, found = self._text, dict[int, int]()
        for length in _MATCHES:
            tail, before = text[-length:], len(text) - 1
            for _ in range(_PLACES):
                if (start := text.rfind(tail, 0, before)) < 0:
                    break
                found[start + length], before = length, start + length - 1
            if before == len(text) - 1:
                break
        return sorted(found.items(), key=lambda pair: pair[::-1], reverse=True)[:_PLACES]


def _going_on(matched: int) -> float:
    """A rough chance that a match of this length grows by a token. Calibration corrects it."""
    return matched**2 / (matched**2 + matched + 5)
