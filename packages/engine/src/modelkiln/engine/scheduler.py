"""Continuous batching: which rows go into each step.

There is no background thread. Whoever waits for a token runs the next step, for every sequence.
"""

import time
from array import array
from collections import abc, deque
from typing import NamedTuple

from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.engine import _native
from modelkiln.engine.errors import engine_closed
from modelkiln.engine.limits import Limits
from modelkiln.engine.pages import Pages
from modelkiln.engine.plan import KV_BYTES, Plan
from modelkiln.engine.runners.abi import NONE, NOT_FINITE, PAGE_SLOTS
from modelkiln.engine.sequence import Generation, Sequence
from modelkiln.engine.step import Step
from modelkiln.engine.turns import Turns

_STEP_ROWS = 256
_SCORED_ROWS = 64  # each holds a whole vocabulary of floats
# What the prefix cache alone may commit: at first, and once evicted text has been asked for again.
_PREFIX_BYTES = (64 << 20, 1 << 30)

# A step's start and end on time.perf_counter, its rows, and the seconds of each operation.
Observer = abc.Callable[[float, float, int, abc.Sequence[float]], None]


class Load(NamedTuple):
    running: int
    waiting: int
    pages: int = 0
    free_pages: int = 0  # those that only the prefix cache holds are among them


def step_rows(limits: Limits) -> int:
    return max(_STEP_ROWS, limits.max_batch_size)


def page_count(limits: Limits) -> int:
    """Enough for a full batch at full length, so an admitted sequence never waits for a page."""
    return limits.max_batch_size * -(-limits.max_kv_cache_capacity // PAGE_SLOTS)


def prefix_pages(plan: Plan, size: int) -> int:
    keys = sum(op.b.width for op in plan.ops if op.kind == "attention" and op.b)
    page_bytes = PAGE_SLOTS * 2 * max(keys, 1) * KV_BYTES[plan.kv_dtype]
    return min(page_count(plan.limits), max(size // page_bytes, 1))


class Scheduler:
    def __init__(self, session: _native.Session, plan: Plan, prefix_cache: bool) -> None:
        self.seconds: array[float] | None = None  # where a profile collects each operation's time
        self.observe: Observer | None = None
        self._session: _native.Session | None = session
        self._ops = len(plan.ops)
        self._vocabulary = plan.logits.width
        self._page_count = page_count(plan.limits)
        self._batch_size = plan.limits.max_batch_size
        self._rows = step_rows(plan.limits)
        self._long_rope_after = plan.long_rope_after
        self._wants = 0  # from the rows of a generation
        self._turns = Turns()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._pages = Pages(*(prefix_pages(plan, n) if prefix_cache else 0 for n in _PREFIX_BYTES))

    @property
    def idle(self) -> bool:
        return not self._running and not self._waiting

    def load(self) -> Load:
        """Takes no lock, so during a step it may be a step behind."""
        running, waiting = list(self._running), list(self._waiting)
        held = len({page for sequence in running for page in sequence.pages})
        queued = sum(not sequence.done for sequence in waiting)
        return Load(len(running), queued, self._page_count, self._page_count - held)

    def submit(self, sequence: Sequence) -> None:
        self._open_session()
        self._waiting.append(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Run one step, or wait for the one that another thread runs. Call it until served."""
        cached, turns = sequence.cached, self._turns
        if turns.taken():
            turns.wait()
            return
        try:
            with turns.lock:
                if not sequence.done and sequence.cached == cached:
                    self._admit()
                    if self._running:
                        self._step(self._open_session(), self._running)
        finally:
            if turns.sleepers:
                turns.wake()

    def finish(self, sequence: Sequence) -> None:
        """End `sequence`. Never waits: during another's step, the next step frees its pages."""
        sequence.done = True
        if sequence.pages and self._turns.lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self._turns.lock.release()
                self._turns.wake()

    def close(self) -> None:
        with self._turns.first():
            self._close()

    def _close(self) -> None:
        self._session = None

    def _open_session(self) -> _native.Session:
        if self._session is None:
            raise engine_closed()
        return self._session

    def _step(self, session: _native.Session, batch: list[Sequence]) -> None:
        step = self._gather(batch, self._rows)
        try:
            tokens = self._run(session, step)
        except _native.Failure as failure:
            self._fail(session, step, failure)
            return
        # In this order, an interrupt in between only makes the next step repeat some rows.
        for place, generation in enumerate(step.sampled):
            generation.accept(tokens[place])
        self._settle(step)

    def _gather(self, batch: list[Sequence], rows: int) -> Step:
        step = Step()
        # Each sequence gets a row, so a long prompt never stalls an answer. Prompts share the rest.
        spare, spare_logits = rows - len(batch), _SCORED_ROWS - 1
        for sequence in batch:
            length = len(sequence.tokens)
            if not sequence.offset and 0 < self._long_rope_after < length:
                self._lengthen(sequence)
            if length - sequence.cached > 1:
                self._pages.reuse(sequence)
            start = sequence.cached
            end = length if length - start <= spare else start + 1 + spare
            if (scored := sequence.first_scored()) is not None:
                scored = max(scored, start)
                end = min(end, scored + 1 + spare_logits)
                spare_logits -= max(end - scored - 1, 0)
            wants, sampler = 0, NONE
            if isinstance(sequence, Generation):
                wants = self._wants
                if end == length:
                    sampler = len(step.samplers)
                    step.samplers.append(sequence.sampler(step.indices))
                    step.sampled.append(sequence)
            spare -= end - start - 1
            if len(sequence.pages) * PAGE_SLOTS < end:
                self._pages.extend(sequence, end)
            step.add(sequence, end, wants, sampler, scored)
        return step

    def _lengthen(self, sequence: Sequence) -> None:
        """Its keys were rotated with LongRoPE's short factors, so all are made again elsewhere."""
        self._pages.remember(sequence)
        sequence.cached = 0
        self._pages.release(sequence)
        del sequence.names[:]
        sequence.offset = self._long_rope_after
        self._pages.collect(self._running)

    def _run(
        self, session: _native.Session, step: Step, states: memoryview | None = None
    ) -> list[int]:
        if not step.scored:
            return self._call(session, step, None, states)
        import numpy as np

        logits = np.empty((sum(len(at) for _, at in step.scored), self._vocabulary), np.float32)
        tokens = self._call(session, step, logits.data, states)
        for sequence, positions in step.scored:
            sequence.score(positions.start, logits[: len(positions)])
            logits = logits[len(positions) :]
        return tokens

    def _call(
        self,
        session: _native.Session,
        step: Step,
        logits: memoryview | None,
        states: memoryview | None,
    ) -> list[int]:
        rows, samplers = b"".join(step.rows), b"".join(step.samplers)
        if self.observe is None and not step.embeddings and states is None:
            return session.step(rows, step.indices, samplers, logits, self.seconds)
        seconds = self.seconds if self.observe is None else array("d", [0]) * (self._ops + 1)
        given, start = (step.embeddings, None, states), time.perf_counter()
        tokens = session.step(rows, step.indices, samplers, logits, seconds, *given)
        if self.observe is not None and seconds is not None:
            self.observe(start, time.perf_counter(), len(step.rows), seconds)
        return tokens

    def _fail(self, session: _native.Session, step: Step, failure: _native.Failure) -> None:
        for sequence, _, _ in step.served:
            if len(step.served) > 1:  # each alone, so that only the one at fault fails
                self._step(session, [sequence])
            else:
                sequence.error, sequence.done = _step_error(*failure.args), True

    def _settle(self, step: Step) -> None:
        for sequence, end, _ in step.served:
            start, sequence.cached = sequence.cached, end
            if end == len(sequence.tokens):
                sequence.done = True
            if end - start >= PAGE_SLOTS:  # at once, for prompts of this batch that start alike
                self._pages.remember(sequence, only_new=True)

    def _retire(self) -> None:
        """Free the pages of ended sequences, and the memory past the last page that is kept."""
        ended = [sequence for sequence in self._running if sequence.done]
        if not ended:
            return
        for sequence in ended:
            self._leave(sequence)
        self._pages.collect(self._running)
        if self._session is not None:
            self._session.release_pages(self._pages.end)

    def _leave(self, sequence: Sequence) -> None:
        self._pages.remember(sequence)
        self._running.remove(sequence)
        self._pages.release(sequence)
        sequence.adapter = None  # an unloaded one is freed with its last user

    def _admit(self) -> None:
        for sequence in self._running:
            if sequence.done:
                self._retire()
                break
        while self._waiting and len(self._running) < self._batch_size:
            if (sequence := self._waiting.popleft()).done:
                sequence.adapter = None
            else:
                self._running.append(sequence)


def _step_error(status: int, message: str) -> ModelkilnError:
    if status == NOT_FINITE:
        return RunnerError(
            f"The model's activations overflow: {message}. Check the checkpoint, or build the "
            "engine with --kv-dtype fp32 or in another mode."
        )
    return RunnerError(f"The runner refused a step: {message}.")
