"""The scheduler's interface over onnxruntime. Each sequence has a cache and steps of its own."""

import os
import time
from array import array
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.providers import CPU, Tuning
from modelkiln.engine import _native
from modelkiln.engine.configs import model_config
from modelkiln.engine.errors import engine_closed
from modelkiln.engine.fallback.decoder import Cache, Decoder
from modelkiln.engine.fallback.shapes import decoder_shapes, most_rows
from modelkiln.engine.fallback.signature import Array, Call
from modelkiln.engine.forking import own_sessions
from modelkiln.engine.graphs import compiled
from modelkiln.engine.graphs.folders import LIBRARY, listed_path
from modelkiln.engine.plan import Plan
from modelkiln.engine.scheduler import Load, Observer, step_rows
from modelkiln.engine.sequence import Generation, Sequence
from modelkiln.engine.steering import Sampler
from modelkiln.engine.turns import Turns


def open_scheduler(
    folder: Path,
    manifest: Manifest,
    plan: Plan,
    runner: _native.Runner,
    threads: int,
    provider: str | None = None,
) -> "GraphScheduler":
    """`provider` takes the place of the one that the engine was built with."""
    folder, options, library, process = folder.absolute(), manifest.options, None, os.getpid()
    if LIBRARY in options:
        library = OperatorLibrary.load(listed_path(folder, manifest, LIBRARY))
    graph, config = listed_path(folder, manifest, "decoder"), model_config(folder)
    embedding = listed_path(folder, manifest, "embedding") if "embedding" in options else None
    choice = compiled.provider_for(folder, manifest, provider)
    shapes = compiled.built_shapes(folder, manifest) if choice.bounded else {}
    if choice.bounded and library is None and not compiled.built_for(manifest, choice):
        nodes = load_model(graph, skim=True).graph
        compiled.refuse_operators(nodes, choice, graph)
        shapes = decoder_shapes(nodes, config, str(graph), plan.limits, plan.long_rope_after)

    def opener(configure: Callable[[Any], None] | None) -> Decoder:
        if os.getpid() != process:
            _check_in_child(folder, manifest, choice.name)
        with compiled.reused(folder, manifest, choice) as kept:
            tuning = Tuning(kept.cache, shapes)
            decoder = Decoder(
                graph, embedding, config, library, threads, str(choice), configure, tuning
            )
        compiled.warn_of_the_cpu(decoder.session)
        own_sessions.add(decoder)
        return decoder

    return GraphScheduler(opener, plan, runner, options, most_rows(shapes))


def _check_in_child(folder: Path, manifest: Manifest, provider: str) -> None:
    if provider != CPU:
        raise RunnerError(
            f"This process was forked after {folder} was loaded, and {provider} does not survive "
            "a fork. Load the engine after the fork, or start the process with 'spawn'."
        )
    for name in manifest.files:  # the folder may have been built again since
        manifest.check_content(folder, name)


class GraphScheduler:
    def __init__(
        self,
        opener: Callable[[Callable[[Any], None] | None], Decoder],
        plan: Plan,
        runner: _native.Runner,
        options: dict[str, Any],
        most_rows: int | None = None,
    ) -> None:
        """`most_rows` bounds a step, if the provider compiled the graph for so many."""
        self.seconds: array[float] | None = None  # totals: the graph's, and sampling's
        self.observe: Observer | None = None
        self._opener, self._plan = opener, plan
        self._decoder: Decoder | None = opener(None)
        self.name = f"onnxruntime ({self.decoder.session.provider})"
        self._most_rows = most_rows or plan.limits.max_kv_cache_capacity
        self._takes_chunks = bool(options.get("takes_chunks"))
        self._gives_every_row = bool(options.get("gives_every_row"))
        self._sampler = Sampler(runner, plan.logits.width)
        self._turns = Turns()
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, tuple[int, Cache | None]] = {}  # with its cached tokens

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            raise engine_closed()
        return self._decoder

    @property
    def idle(self) -> bool:
        return not self._running and not self._waiting

    def load(self) -> Load:
        return Load(len(self._running), sum(not each.done for each in list(self._waiting)))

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
                    if self.decoder not in own_sessions:  # a fork has left its threads behind
                        self._decoder = self._opener(None)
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
        wanted = end - start if _wants_every_row(sequence) else 1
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
        if _wants_every_row(sequence) and not self._gives_every_row:
            end = start + 1
        elif self._takes_chunks:
            end = min(length, start + step_rows(self._plan.limits))
        else:
            end = start + 1 if start else length
        end = min(end, start + self._most_rows)
        # A graph takes the long factors only for a call that reaches past the threshold.
        threshold = self._plan.long_rope_after
        return max(end, threshold + 1) if 0 < threshold < length else end

    def _serve(self, sequence: Sequence, logits: Array, start: int, end: int) -> None:
        if not (logits < np.inf).all():  # a graph may well rule a token out with -inf
            raise RunnerError(
                "The model's activations overflow: its logits are not finite. Check the "
                "checkpoint, or build the engine in another mode."
            )
        if (scored := sequence.first_scored()) is not None and scored < end:
            scored = max(scored, start)
            if len(logits) < end - scored:
                raise RunnerError("The graph gives only the last logits of so long a prompt.")
            sequence.score(scored, logits[scored - end :])
        if isinstance(sequence, Generation) and end == len(sequence.tokens):
            sequence.accept(self._sampler.draw(sequence, logits[-1]))


def _wants_every_row(sequence: Sequence) -> bool:
    scored = sequence.first_scored()
    return scored is not None and scored < len(sequence.tokens) - 1
