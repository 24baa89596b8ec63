"""A scheduler whose steps also check a tree of guesses for each answer.

A row's logits do not depend on the rows around it, and a draw is fixed by the seed and the
position. So the token sampled at a node is the one that plain decoding would sample there, and
following the children that match gives plain decoding's answer, greedy or sampled.
"""

from array import array
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from modelkiln.engine import _native
from modelkiln.engine.plan import Plan
from modelkiln.engine.results import Acceptance
from modelkiln.engine.runners.abi import WANT_HIDDEN
from modelkiln.engine.scheduler import Scheduler
from modelkiln.engine.sequence import Generation, Sequence
from modelkiln.engine.speculation.drafter import Drafter, Node, States
from modelkiln.engine.speculation.guessing import Guesser, Trees
from modelkiln.engine.speculation.trees import add_tree, follow, trunk_first
from modelkiln.engine.step import Step, slot_of

if TYPE_CHECKING:
    from modelkiln.engine.speculation.states import StateStore


class Verifier(Scheduler):
    def __init__(
        self,
        session: _native.Session,
        plan: Plan,
        prefix_cache: bool,
        drafter: Drafter,
        tree_size: int | None,
    ) -> None:
        super().__init__(session, plan, prefix_cache)
        self._states: StateStore | None = None
        if drafter.wants_states:
            from modelkiln.engine.speculation import states

            width = sum(op.a.width for op in plan.ops if op.kind == "tap" and op.a)
            self._states, self._wants = states.StateStore(width, self._rows), WANT_HIDDEN
        self._guesser = Guesser(drafter, plan, tree_size, partial(_reader, self._states))

    def submit(self, sequence: Sequence) -> None:
        if isinstance(sequence, Generation):
            sequence.acceptance = Acceptance()
        super().submit(sequence)

    def _step(self, session: _native.Session, batch: list[Sequence]) -> None:
        trees = self._guesser.propose(batch, self._rows - len(batch)) if batch else {}
        step, tokens = self._attempt(session, batch, trees)
        if trees and isinstance(tokens, _native.Failure):
            # A guess may overflow where the answer never goes.
            trees = {}
            step, tokens = self._attempt(session, batch, trees)
        if isinstance(tokens, _native.Failure):
            self._fail(session, step, tokens)
            return

        line = self._keep_states(step)
        ends: dict[Sequence, int] = {}
        rows = accepted = 0
        sampled = tokens[len(step.sampled) :]  # at the trees' nodes, in the order of `step.sampled`
        for sequence, token in zip(step.sampled, tokens, strict=False):
            if nodes := trees.get(sequence):
                found = sampled[rows : rows + len(nodes)]
                accepted += self._accept(session, sequence, nodes, token, found, line + rows)
                ends[sequence], rows = len(sequence.tokens) - 1, rows + len(nodes)
            else:
                sequence.accept(token)
        if ends:
            step.served = [(each, ends.get(each, end), at) for each, end, at in step.served]
        self._settle(step)
        self._guesser.learn(step, rows, accepted)

    def _attempt(
        self, session: _native.Session, batch: list[Sequence], trees: Trees
    ) -> tuple[Step, list[int] | _native.Failure]:
        for sequence, nodes in trees.items():
            trees[sequence] = trunk_first(nodes)
            self._pages.extend(sequence, len(sequence.tokens) + len(nodes))
        step = self._gather(batch, self._rows - sum(map(len, trees.values())))
        for each, _, table in step.served if trees else ():
            if isinstance(each, Generation) and each in trees:
                add_tree(step, each, table, trees[each], self._wants)
        try:
            return step, self._run(session, step, self._states.out if self._states else None)
        except _native.Failure as failure:
            return step, failure

    def _keep_states(self, step: Step) -> int:
        """Of the rows that are no guess. Returns how many lines they took."""
        line = 0
        if self._states is not None:
            for sequence, end, _ in step.served:
                if isinstance(sequence, Generation):
                    first, line = line, line + end - sequence.cached
                    self._states.keep(sequence.pages, sequence.cached, range(first, line))
        return line

    def _accept(
        self,
        session: _native.Session,
        sequence: Generation,
        nodes: list[Node],
        first: int,
        sampled: list[int],
        line: int,
    ) -> int:
        """Move the right guesses' keys into place, and take their tokens. Returns how many."""
        length, path = len(sequence.tokens), list(follow(nodes, first, sampled))
        moves = array("i")
        for depth, place in enumerate(path):
            if place != depth:
                moves.extend(slot_of(sequence.pages, length + at) for at in (place, depth))
        if moves:
            session.copy_slots(moves)
        if self._states is not None:
            self._states.keep(sequence.pages, length, (line + place for place in path))
        sequence.accept(first)
        for place in path:
            if not sequence.done:
                sequence.accept(sampled[place])
        accepted, tally = len(sequence.tokens) - length - 1, sequence.acceptance
        assert tally is not None
        tally.verifications += 1
        tally.drafted += len(nodes)
        tally.accepted += accepted
        return accepted

    def _leave(self, sequence: Sequence) -> None:
        self._guesser.end(sequence)
        super()._leave(sequence)

    def _retire(self) -> None:
        super()._retire()
        if self._states is not None:
            self._states.release(self._pages.end)

    def _close(self) -> None:
        if self._session is not None:
            super()._close()
            self._guesser.close()
            if self._states is not None:
                self._states.release(0)


def _reader(store: "StateStore | None", sequence: Sequence) -> States:
    return _no_states if store is None else partial(store.read, sequence.pages)


def _no_states(_start: int, _end: int) -> NoReturn:
    raise TypeError("A drafter that reads hidden states must set wants_states.")
