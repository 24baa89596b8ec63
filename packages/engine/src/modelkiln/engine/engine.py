"""A loaded engine."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from modelkiln.contract.cpu import thread_count
from modelkiln.contract.errors import DamagedFileError, InputError, LimitError, RunnerError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import _native
from modelkiln.engine.options import Keywords, Options
from modelkiln.engine.plan import PLAN, WEIGHTS, Plan
from modelkiln.engine.prompts import Prompt, prompt_ids
from modelkiln.engine.results import Completion
from modelkiln.engine.runners import abi
from modelkiln.engine.runners.choice import load_runner
from modelkiln.engine.scheduler import Scheduler, page_count, step_rows
from modelkiln.engine.sequence import Generation, Scoring
from modelkiln.engine.streaming import Stream
from modelkiln.engine.text.stream import TextStream
from modelkiln.engine.text.tokenizer import Tokenizer, end_token_ids
from modelkiln.engine.weights import read_weights

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt


class Engine:
    """A model ready to run. Get one from `Engine.load`. Threads may share it."""

    def __init__(self, folder: Path, threads: int, runner: _native.Runner) -> None:
        manifest = Manifest.read(folder, "engine")
        manifest.check_sizes(folder, [PLAN, WEIGHTS])
        with ThreadPoolExecutor(1) as pool:
            weights = pool.submit(read_weights, folder, manifest)
            for name in manifest.files.keys() - {WEIGHTS}:
                manifest.check_content(folder, name)
            self._plan = Plan.read(folder / PLAN)
            self._tokenizer = Tokenizer.load(folder)
            self._ends = end_token_ids(folder, self._tokenizer)
        self._runner = runner.name
        self._threads = threads
        session = _open_session(folder, self._plan, weights.result(), runner, threads)
        self._scheduler = Scheduler(session, self._plan.limits)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], threads: int | None = None, runner: str | None = None
    ) -> Self:
        """By default, a thread for each core of the CPU budget and the best runner for this CPU."""
        return cls(Path(path), thread_count(threads), load_runner(runner))

    @property
    def runner(self) -> str:
        """The runner in use, such as "cpu_avx2"."""
        return self._runner

    @property
    def mode(self) -> str:
        """The graph that the engine was built from, such as "q4"."""
        return self._plan.mode

    def logits(self, prompt: Prompt) -> "npt.NDArray[np.float32]":
        """The logits after each token of the prompt, [tokens, vocabulary], from an empty cache."""
        import numpy as np

        ids = prompt_ids(prompt, self._tokenizer, self._plan)
        logits = np.empty((len(ids), self._plan.logits.width), np.float32)
        sequence = Scoring(ids, logits.data)
        try:
            self._scheduler.submit(sequence)
            while not sequence.done:
                self._scheduler.advance(sequence)
        finally:
            self._scheduler.finish(sequence)
        if sequence.error:
            raise sequence.error
        return logits

    def generate(self, prompt: Prompt, **options: Unpack[Keywords]) -> Completion:
        """The whole answer to raw text, token ids or chat messages."""
        ids = prompt_ids(prompt, self._tokenizer, self._plan)
        with self._stream(ids, Options.of(options)) as stream:
            pieces = list(stream)
        reason = pieces[-1].finish_reason
        assert reason is not None
        tokens = [token for piece in pieces for token in piece.token_ids]
        return Completion("".join(piece.text for piece in pieces), tokens, reason, len(ids))

    def stream(self, prompt: Prompt, **options: Unpack[Keywords]) -> Stream:
        """The answer, piece by piece. All of an engine's open streams advance in one batch."""
        return self._stream(prompt_ids(prompt, self._tokenizer, self._plan), Options.of(options))

    def close(self) -> None:
        """Free the weights, the cache and the threads."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _stream(self, ids: list[int], options: Options) -> Stream:
        capacity = self._plan.limits.max_kv_cache_capacity
        if len(ids) >= capacity:
            raise LimitError(
                f"The prompt has {len(ids):,} tokens, which leaves no room for an answer in a "
                f"cache of {capacity:,}. Shorten it."
            )
        stop = () if options.stop is None else options.stop
        if self._tokenizer is None and stop:
            raise InputError("This engine has no tokenizer.json, so it cannot honour stop strings.")
        text = TextStream(self._tokenizer, ids, stop) if self._tokenizer else None
        return Stream(self._scheduler, Generation(ids, options, self._ends, capacity), text)


def _open_session(
    folder: Path, plan: Plan, weights: memoryview, runner: _native.Runner, threads: int
) -> _native.Session:
    try:
        return _native.Session(
            runner,
            b"".join(map(abi.pack_op, plan.ops)),
            plan.buffer_widths,
            weights,
            plan.logits,
            step_rows(plan.limits),
            page_count(plan.limits),
            abi.TYPES[plan.kv_dtype],
            threads,
        )
    except (KeyError, OverflowError, TypeError, struct.error):
        problem = "a field has the wrong type or an unknown value"
    except _native.Failure as failure:
        status, problem = failure.args
        if status == abi.NO_MEMORY:
            raise LimitError(
                f"{folder} does not fit this machine: {problem}. Build it with a smaller "
                "--max-kv-cache-capacity or --max-batch-size."
            ) from None
        if status != abi.INVALID:
            raise RunnerError(f"The runner cannot start {threads} threads: {problem}.") from None
    raise DamagedFileError(f"{folder / PLAN} is damaged: {problem}. Build the engine again.")
