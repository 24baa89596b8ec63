"""The scheduler's interface over onnxruntime. Each sequence has a cache and steps of its own."""

import mmap
import time
from array import array
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.contract.errors import InputError, ModelkilnError, RunnerError
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.engine import _native
from modelkiln.engine.configs import model_config
from modelkiln.engine.fallback.decoder import Cache, Decoder
from modelkiln.engine.fallback.signature import Array, Call
from modelkiln.engine.graphs.folders import LIBRARY, listed_path
from modelkiln.engine.plan import Plan
from modelkiln.engine.runners import abi
from modelkiln.engine.scheduler import Observer, step_rows
from modelkiln.engine.sequence import Generation, Scoring, Sequence
from modelkiln.engine.turns import Turns

_NONE = abi.NONE
_SAMPLED_ROW = abi.ROW.pack(_NONE, _NONE, 0, _NONE, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0)


def open_scheduler(
    folder: Path,
    manifest: Manifest,
    plan: Plan,
    runner: _native.Runner,
    threads: int,
    provider: str | None = None,
) -> "GraphScheduler":
    """`provider` takes the place of the one that the engine was built with."""
    options, library = manifest.options, None
    if LIBRARY in options:
        library = OperatorLibrary.load(listed_path(folder, manifest, LIBRARY))
    graph, config = listed_path(folder, manifest, "decoder"), model_config(folder)
    embedding = listed_path(folder, manifest, "embedding") if "embedding" in options else None
    provider = options.get("provider") if provider is None else provider
    return GraphScheduler(
        partial(Decoder, graph, embedding, config, library, threads, provider),
        plan,
        runner,
        options,
    )


class GraphScheduler:
    def __init__(
        self,
        opener: Callable[[Callable[[Any], None] | None], Decoder],
        plan: Plan,
        runner: _native.Runner,
        options: dict[str, Any],
    ) -> None:
        self.seconds: array[float] | None = None  # totals: the graph's, and sampling's
        self.observe: Observer | None = None
        self._opener, self._plan = opener, plan
        self._decoder: Decoder | None = opener(None)
        self.name = f"onnxruntime ({self.decoder.session.provider})"
        self._takes_chunks = bool(options.get("takes_chunks"))
        self._gives_every_row = bool(options.get("gives_every_row"))
        ops, widths = b"".join(map(abi.pack_op, plan.ops)), plan.buffer_widths
        aligned = mmap.mmap(-1, 1)  # in place of weights
        self._sampler = _native.Session(runner, ops, widths, aligned, plan.logits, 1, 1, 0, 1)
        self._turns = Turns()
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, tuple[int, Cache | None]] = {}  # with its cached tokens

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            raise InputError("This engine is closed. Load it again with Engine.load.")
        return self._decoder

    def reopen(self, configure: Callable[[Any], None] | None) -> None:
        """With other session options, which onnxruntime takes only at the start."""
        with self._turns.first():
            self._decoder = None
            self._decoder = self._opener(configure)

    def submit(self, sequence: Sequence) -> None:
        _ = self.decoder
        self._waiting.append(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Run its next step, or while it has no place, a step of each that has."""
        cached, turns = sequence.cached, self._turns
        if turns.taken():
            turns.wait()
            return
        try:
            with turns.lock:
                if not sequence.done and sequence.cached == cached:
                    self._admit()
                    for each in [sequence] if sequence in self._running else list(self._running):
                        self._step(self.decoder, each)
        finally:
            turns.wake()

    def finish(self, sequence: Sequence) -> None:
        """End `sequence`. Never waits: during another's step, the next step frees its cache."""
        sequence.done = True
        if self._turns.lock.acquire(blocking=False):
            try:
                self._running.pop(sequence, None)
            finally:
                self._turns.lock.release()
                self._turns.wake()

    def close(self) -> None:
        with self._turns.first():
            self._decoder = None
            self._running = dict.fromkeys(self._running, (0, None))

    def _admit(self) -> None:
        self._running = {each: kept for each, kept in self._running.items() if not each.done}
        while self._waiting and len(self._running) < self._plan.limits.max_batch_size:
            if not (sequence := self._waiting.popleft()).done:
                self._running[sequence] = (0, None)

    def _step(self, decoder: Decoder, sequence: Sequence) -> None:
        (start, cache), length = self._running[sequence], len(sequence.tokens)
        if start <= self._plan.long_rope_after < length and self._plan.long_rope_after:
            start, cache = 0, None  # its keys were rotated with LongRoPE's short factors
        end = self._end(sequence, start)
        wanted = end - start if isinstance(sequence, Scoring) else 1
        began = time.perf_counter()
        try:
            call = Call(sequence.tokens[start:end], start, wanted, sequence.images)
            logits, cache = decoder.run(call, cache)
            ran = time.perf_counter()
            self._serve(sequence, logits[-wanted:], start, end)
        except ModelkilnError as error:
            sequence.error, sequence.done = error, True
            return
        self._running[sequence], sequence.cached = (end, cache), end
        if end == len(sequence.tokens):
            sequence.done = True
        now = time.perf_counter()
        if self.seconds is not None:
            self.seconds[0] += ran - began
            self.seconds[1] += now - ran
        if self.observe is not None:
            self.observe(began, now, end - start, (ran - began, now - ran))

    def _end(self, sequence: Sequence, start: int) -> int:
        """Where the rows of its next step end."""
        length = len(sequence.tokens)
        if isinstance(sequence, Scoring) and not self._gives_every_row:
            end = start + 1
        elif self._takes_chunks:
            end = min(length, start + step_rows(self._plan.limits))
        else:
            end = start + 1 if start else length
        # A graph takes the long factors only for a call that reaches past the threshold.
        threshold = self._plan.long_rope_after
        return max(end, threshold + 1) if 0 < threshold < length else end

    def _serve(self, sequence: Sequence, logits: Array, start: int, end: int) -> None:
        if not (logits < np.inf).all():  # a graph may well rule a token out with -inf
            raise RunnerError(
                "The model's activations overflow: its logits are not finite. Check the "
                "checkpoint, or build the engine in another mode."
            )
        if isinstance(sequence, Scoring):
            if len(logits) < end - start:
                raise RunnerError("The graph gives only the last logits of so long a prompt.")
            np.asarray(sequence.out)[start:end] = logits
        elif isinstance(sequence, Generation) and end == len(sequence.tokens):
            indices = array("i", [0])
            sampler, line = sequence.sampler(indices), np.maximum(logits, -1e30)
            (token,) = self._sampler.step(_SAMPLED_ROW, indices, sampler, hidden_in=line.data)
            sequence.accept(token)
