"""Drafters for tests."""

import random

from modelkiln.engine.speculation.drafter import ROOT, Node


class Oracle:
    """Knows some texts. Hides their next tokens in a random tree, and is sometimes wrong."""

    name, wants_states, cost = "oracle", False, 0.0

    def __init__(self, texts=(), right=0.8, vocabulary=200):
        self.texts, self.right, self.vocabulary = list(texts), right, vocabulary
        self.random, self.open = random.Random(0), 0

    def begin(self, tokens, states):
        self.open += 1
        return Guessing(self, tokens, states)

    def close(self):
        pass

    def coming(self, tokens):
        return next((t[len(tokens) :] for t in self.texts if t[: len(tokens)] == tokens), [])

    def tree(self, tokens, _states, budget):
        """It takes no notice of the budget's depth, so that paths run past every end."""
        coming, nodes, tip = self.coming(tokens), [], ROOT
        while len(nodes) < budget.nodes:
            if coming and self.random.random() < 0.6:
                token, parent, tip = coming.pop(0), tip, len(nodes)
                if self.random.random() > self.right:
                    token = (token + 1) % self.vocabulary
            else:
                token = self.random.randrange(self.vocabulary)
                parent = self.random.randrange(ROOT, len(nodes))
            nodes.append(Node(token, parent, 0.9 ** len(nodes)))
        return nodes


class Guessing:
    def __init__(self, drafter, tokens, states):
        self._drafter, self._given = drafter, (tokens, states)

    def propose(self, budget):
        return self._drafter.tree(*self._given, budget)

    def end(self):
        self._drafter.open -= 1
