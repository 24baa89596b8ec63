"""Which guesses each step checks: a forced number, or as many as pay."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from modelkiln.contract import progress
from modelkiln.contract.errors import ModelkilnError
from modelkiln.engine.plan import Plan
from modelkiln.engine.prompts import table_size
from modelkiln.engine.sequence import Generation, Sequence
from modelkiln.engine.speculation.calibration import Calibration
from modelkiln.engine.speculation.drafter import Budget, Draft, Drafter, Node, States
from modelkiln.engine.speculation.pacing import Pacer
from modelkiln.engine.speculation.trees import MAX_TREE_SIZE, depth_of, within
from modelkiln.engine.step import Step

Trees = dict[Generation, list[Node]]

_READ_EVERY = 5  # prompts, while the drafter does not pay


@dataclass
class _Work:
    draft: Draft | None = None
    read: int = 0  # tokens that the drafter has seen
    failed: bool = False


class Guesser:
    """For each step, call `propose`, and then `learn` if the step succeeded."""

    def __init__(
        self, drafter: Drafter, plan: Plan, size: int | None, states: Callable[[Sequence], States]
    ) -> None:
        self._drafter, self._states, self._forced = drafter, states, size is not None
        self._nodes = (size or min(plan.limits.max_verify_tree_size, MAX_TREE_SIZE)) - 1
        self._capacity = plan.limits.max_kv_cache_capacity
        self._long_rope_after = plan.long_rope_after
        self._vocabulary = table_size(plan)
        self._works: dict[Sequence, _Work] = {}  # of the sequences that have their first token
        self._pacer, self._calibration = Pacer(drafter.cost), Calibration()
        self._unread_prompts = 0
        # About the step in progress.
        self._steady = False
        self._began = self._drafted = self._backlog = 0.0
        self._claims: list[tuple[Generation, int, list[Node]]] = []

    def propose(self, batch: list[Sequence], rows: int) -> Trees:
        """At most `rows` nodes in all."""
        self._began, self._claims = perf_counter(), []
        decoding = [
            sequence
            for sequence in batch
            if isinstance(sequence, Generation)
            and sequence in self._works
            and sequence.cached + 1 == len(sequence.tokens)
        ]
        steady = len(decoding) == len(batch)
        self._steady = steady and not self._forced
        if self._forced:
            share = rows // (len(decoding) if steady else 2 * len(batch))
            trees = {each: self._draft(each, Budget(share, share, 0.0)) for each in decoding}
        else:  # a prompt's rows already use what arithmetic there is to spare
            trees = self._paced(decoding, rows) if steady else {}
        self._drafted = perf_counter()
        return {sequence: nodes for sequence, nodes in trees.items() if nodes}

    def learn(self, step: Step, rows: int, accepted: int) -> None:
        """`rows` of the step were guesses."""
        if self._claims:
            ended = perf_counter()
            for sequence, length, nodes in self._claims:
                self._calibration.learn(nodes, sequence.tokens[length:])
            depth = max(depth_of(nodes) for _, _, nodes in self._claims)
            drafting = self._drafted - self._began + perf_counter() - ended
            seconds = ended - self._drafted
            self._pacer.drafted(drafting, self._backlog, depth, seconds, rows, accepted)
        elif self._steady:
            self._pacer.plain(perf_counter() - self._drafted)
        elif step.rows:
            self._pacer.prompt(perf_counter() - self._drafted, len(step.rows))
        for sequence in step.sampled:
            if sequence in self._works:
                assert sequence.acceptance is not None
                sequence.acceptance.steps += 1
            elif not sequence.done:
                self._begin(sequence)

    def end(self, sequence: Sequence) -> None:
        if (work := self._works.pop(sequence, None)) and work.draft is not None:
            work.draft.end()

    def close(self) -> None:
        for sequence in list(self._works):
            self.end(sequence)
        self._drafter.close()

    def _begin(self, sequence: Generation) -> None:
        """A drafter reads the prompt as part of prefill, unless it has stopped paying."""
        self._pacer.restart(alone=not self._works)
        # A guess's row gives no logits, so an answer that needs them gets no guesses.
        work = self._works[sequence] = _Work(failed=sequence.first_scored() is not None)
        if work.failed or self._forced or not self._drafter.cost:
            return
        self._unread_prompts += 1
        if self._pacer.promising or self._unread_prompts == _READ_EVERY:
            self._unread_prompts = 0
            self._draft(sequence, Budget(1, 1, 1.0))

    def _paced(self, batch: list[Generation], rows: int) -> Trees:
        pacer, cost = self._pacer, self._drafter.cost
        works = ((len(each.tokens), self._works[each]) for each in batch)
        self._backlog = cost * sum(n - 1 - work.read for n, work in works if not work.failed)
        risked, depth = pacer.room(len(batch), self._backlog)
        if not (rows := min(rows, risked)):
            return {}
        budget = Budget(rows, depth, self._calibration.claim_for(pacer.least_chance))
        trees: Trees = {}
        for sequence in batch:
            nodes = self._draft(sequence, budget)
            self._claims.append((sequence, len(sequence.tokens), nodes))
            trees[sequence] = self._calibration.corrected(nodes)
        ranked = [(node.chance, sequence) for sequence, nodes in trees.items() for node in nodes]
        ranked.sort(key=lambda pair: -pair[0])
        count = pacer.choose(chance for chance, _ in ranked[:rows])
        owners = [sequence for _, sequence in ranked[:count]]
        return {sequence: nodes[: owners.count(sequence)] for sequence, nodes in trees.items()}

    def _draft(self, sequence: Generation, budget: Budget) -> list[Node]:
        work, length = self._works[sequence], len(sequence.tokens)
        count = min(self._nodes, budget.nodes, self._capacity - length)  # each node takes a slot
        depth = min(count, budget.depth, sequence.last - length - 1)
        if self._long_rope_after and not sequence.offset:  # past it, every key changes
            depth = min(depth, self._long_rope_after - length)
        if depth < 1 or work.failed:
            return []
        try:
            if work.draft is None:
                work.draft = self._drafter.begin(sequence.tokens, self._states(sequence))
            nodes = work.draft.propose(Budget(count, depth, budget.chance))
        except ModelkilnError as error:
            work.failed = True
            progress.warn(f"The rest of this answer is decoded without speculation. {error}")
            return []
        work.read = length
        return within(nodes[:count], depth, self._vocabulary)
