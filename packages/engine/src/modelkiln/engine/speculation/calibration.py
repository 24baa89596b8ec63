"""From the chances that a drafter claims to those that it has lately shown."""

from collections.abc import Sequence
from math import log

from modelkiln.engine.speculation.drafter import ROOT, Node
from modelkiln.engine.speculation.trees import likeliest

_BINS = 10
_MEMORY = 0.95  # so a bin follows its last 20 trials or so
_TRUST = 2  # trials that the drafter's own claim counts for


class Calibration:
    """Guesses are binned by their claimed chance, given that their parent is right."""

    def __init__(self) -> None:
        self._hits = [0.0] * (_BINS + 1)
        self._trials = [0.0] * (_BINS + 1)
        self._claimed = self._shown = 1.0  # recent sums of -log(chance) of the best first guess

    def claim_for(self, chance: float) -> float:
        """About what the drafter claims for a path that has this chance."""
        return float(chance ** min(max(self._claimed / self._shown, 0.2), 5))

    def corrected(self, nodes: list[Node]) -> list[Node]:
        found: list[Node] = []
        for node in nodes:
            claim = _claim(nodes, node)
            at = int(claim * _BINS)
            chance = (self._hits[at] + _TRUST * claim) / (self._trials[at] + _TRUST)
            above = 1.0 if node.parent == ROOT else found[node.parent].chance
            found.append(Node(node.token, node.parent, above * chance))
        if found:
            self._claimed = self._claimed * _MEMORY - log(max(nodes[0].chance, 0.01) * 0.99)
            self._shown = self._shown * _MEMORY - log(max(found[0].chance, 0.01) * 0.99)
        return likeliest(found, len(found))

    def learn(self, nodes: list[Node], tokens: Sequence[int]) -> None:
        """`tokens` came next. They judge guesses that were never checked too, at no cost."""
        parent = ROOT
        for token in tokens:
            right = len(nodes)
            for place, node in enumerate(nodes):
                if node.parent == parent:
                    at = int(_claim(nodes, node) * _BINS)
                    self._hits[at] = self._hits[at] * _MEMORY + (node.token == token)
                    self._trials[at] = self._trials[at] * _MEMORY + 1
                    right = place if node.token == token else right
            parent = right


def _claim(nodes: list[Node], node: Node) -> float:
    above = 1.0 if node.parent == ROOT else nodes[node.parent].chance
    return min(node.chance / above, 1.0) if above > 0 and node.chance > 0 else 0.0
