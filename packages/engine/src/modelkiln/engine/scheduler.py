"""Continuous batching: which rows go into each step, and which pages they use.

There is no background thread. Whoever waits for a token runs the next step, for every sequence.
"""

import time
from array import array
from collections import deque

from modelkiln.contract.errors import InputError, ModelkilnError, RunnerError
from modelkiln.engine import _native
from modelkiln.engine.forking import fork_safe_lock
from modelkiln.engine.plan import Limits
from modelkiln.engine.runners.abi import NONE, NOT_FINITE, PAGE_SLOTS, ROW, WANT_LOGITS
from modelkiln.engine.sequence import Generation, Scoring, Sequence

_STEP_ROWS = 256
_SCORED_ROWS = 64  # each holds a whole vocabulary of floats
_POLL_S = 0.001


def step_rows(limits: Limits) -> int:
    return max(_STEP_ROWS, limits.max_batch_size)


def page_count(limits: Limits) -> int:
    """Enough for a full batch at full length, so an admitted sequence never waits for a page."""
    return limits.max_batch_size * -(-limits.max_kv_cache_capacity // PAGE_SLOTS)


class Scheduler:
    def __init__(self, session: _native.Session, limits: Limits, long_rope_after: int = 0) -> None:
        self.seconds: array[float] | None = None  # where a profile collects each operation's time
        self._session: _native.Session | None = session
        self._batch_size = limits.max_batch_size
        self._rows = step_rows(limits)
        self._long_rope_after = long_rope_after
        self._lock = fork_safe_lock()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        # Freed pages are used again, lowest first, before a fresh one commits more memory.
        self._freed: list[int] = []
        self._fresh = 0

    def submit(self, sequence: Sequence) -> None:
        self._open_session()
        self._waiting.append(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Run one step, or wait a moment while another thread does. Call it until served."""
        cached = sequence.cached
        # The lock is not fair, so a thread that queued for it could sit on a finished token.
        if self._lock.locked():
            time.sleep(_POLL_S)
            return
        with self._lock:
            if not sequence.done and sequence.cached == cached:
                self._admit()
                self._step(self._open_session(), self._running)

    def finish(self, sequence: Sequence) -> None:
        """End `sequence`. Never waits: during another's step, the next step frees its pages."""
        sequence.done = True
        if sequence.pages and self._lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._session = None

    def _open_session(self) -> _native.Session:
        if self._session is None:
            raise InputError("This engine is closed. Load it again with Engine.load.")
        return self._session

    def _step(self, session: _native.Session, batch: list[Sequence]) -> None:
        rows: list[bytes] = []
        samplers: list[bytes] = []
        indices, embeddings = array("i"), bytearray()
        logits = None
        served: list[tuple[Sequence, int]] = []
        sampled: list[Generation] = []
        # Each sequence gets a row, so a long prompt never stalls an answer. Prompts share the rest.
        spare = self._rows - len(batch)
        for sequence in batch:
            if not sequence.offset and 0 < self._long_rope_after < len(sequence.tokens):
                # Its keys were rotated with the short factors, so all are made again.
                sequence.cached = 0
                sequence.offset = self._long_rope_after
            start, length = sequence.cached, len(sequence.tokens)
            end = min(length, start + 1 + spare)
            wants, sampler = 0, NONE
            if isinstance(sequence, Scoring):
                if logits is not None:
                    continue
                end = min(end, start + _SCORED_ROWS)
                wants, logits = WANT_LOGITS, sequence.out[start:end]
            elif end == length and isinstance(sequence, Generation):
                sampler = len(samplers)
                samplers.append(sequence.sampler(indices))
                sampled.append(sequence)
            spare -= end - start - 1
            self._add_rows(rows, indices, embeddings, sequence, end, wants, sampler)
            served.append((sequence, end))

        arguments = (b"".join(rows), indices, b"".join(samplers), logits, self.seconds)
        try:
            tokens = (
                session.step(*arguments, embeddings) if embeddings else session.step(*arguments)
            )
        except _native.Failure as failure:
            for sequence, _ in served:
                if len(served) > 1:  # each alone, so that only the one at fault fails
                    self._step(session, [sequence])
                else:
                    sequence.error, sequence.done = _step_error(*failure.args), True
            return
        # In this order, an interrupt in between only makes the next step repeat some rows.
        for generation, token in zip(sampled, tokens, strict=True):
            generation.accept(token)
        for sequence, end in served:
            sequence.cached = end
            if end == len(sequence.tokens):
                sequence.done = True

    def _retire(self) -> None:
        """Free the pages of ended sequences, and the memory past the last page still in use."""
        ended = [sequence for sequence in self._running if sequence.done]
        if not ended:
            return
        for sequence in ended:
            self._running.remove(sequence)
            del sequence.pages[:]
        used = {page for sequence in self._running for page in sequence.pages}
        fresh = max(used, default=-1) + 1
        freed = [page for page in reversed(range(fresh)) if page not in used]
        self._freed, self._fresh = freed, fresh
        if self._session is not None:
            self._session.release_pages(fresh)

    def _admit(self) -> None:
        self._retire()
        while self._waiting and len(self._running) < self._batch_size:
            if not (sequence := self._waiting.popleft()).done:
                self._running.append(sequence)

    def _add_rows(
        self,
        rows: list[bytes],
        indices: "array[int]",
        embeddings: bytearray,
        sequence: Sequence,
        end: int,
        wants: int,
        last_sampler: int,
    ) -> None:
        pages, table = sequence.pages, len(indices)
        while len(pages) * PAGE_SLOTS < end:
            pages.append(self._take_page())
        indices += pages
        images, offset = sequence.images, sequence.offset
        for at in range(sequence.cached, end):
            slot = pages[at // PAGE_SLOTS] * PAGE_SLOTS + at % PAGE_SLOTS
            sampler = last_sampler if at == end - 1 else NONE
            given = (sequence.tokens[at], NONE, NONE, NONE)
            position = (at + offset,) * 3
            if images is not None:
                time_step, row, column = images.position(at)
                position = (time_step + offset, row + offset, column + offset)
                if line := images.embeddings.get(at):
                    given = (NONE, len(embeddings) // len(line), NONE, NONE)
                    embeddings += line
            rows.append(ROW.pack(*given, slot, *position, table, at + 1, 0, 0, wants, sampler))

    def _take_page(self) -> int:
        if self._freed:
            return self._freed.pop()
        self._fresh += 1
        return self._fresh - 1


def _step_error(status: int, message: str) -> ModelkilnError:
    if status == NOT_FINITE:
        return RunnerError(
            f"The model's activations overflow: {message}. Check the checkpoint, or build the "
            "engine with --kv-dtype fp32 or in another mode."
        )
    return RunnerError(f"The runner refused a step: {message}.")
