"""modelkiln through its public interface. Unlike the peers, it also turns each token into text."""

import importlib.metadata
import time
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import numpy.typing as npt

from benchmarks.method import DECODE, SCORED, THREADS
from modelkiln.engine import Engine
from modelkiln.engine.runners.choice import load_runner
from modelkiln.engine.streaming import Stream


class KilnDriver:
    def __init__(self, path: str, runner: str | None) -> None:
        tier = runner or load_runner("auto").name  # never a GPU, as the peers have none
        self._engine = Engine.load(path, threads=THREADS, runner=tier)
        self._streams: list[Stream] = []
        self._length = 0
        release = importlib.metadata.version("modelkiln")
        self.description = f"modelkiln {release}, q4, runner {self._engine.runner}"

    def runner(self) -> str:
        return self._engine.runner

    def reset(self, length: int) -> None:
        while self._streams:
            self._streams.pop().close()
        self._length = length

    def prefill(self, prompt: Sequence[int]) -> int:
        self._open(prompt)
        return self.step()

    def step(self) -> int:
        (token,) = next(self._streams[0]).token_ids
        return int(token)

    def decode_together(self, prompts: Sequence[Sequence[int]]) -> float:
        """Total tokens per second of sequences that advance in the same steps."""
        # The slack keeps every sequence in the batch to the end, should one get ahead.
        self.reset(len(prompts[0]) + 2 * DECODE)
        for prompt in prompts:
            self._open(prompt)
        for stream in self._streams:
            next(stream)
        start = time.perf_counter()
        for _ in range(DECODE):
            for stream in self._streams:
                next(stream)
        seconds = time.perf_counter() - start
        self.reset(0)
        return len(prompts) * DECODE / seconds

    def scored_logits(self, window: Sequence[int]) -> npt.NDArray[np.float32]:
        return self._engine.logits(list(window))[-SCORED:]

    def weight_bytes(self) -> int:
        return self.workload()["weight_bytes"]

    # The measuring module is imported late, so that it is no part of the memory measured.

    def workload(self) -> dict[str, int]:
        from modelkiln.engine.bench.measure import workload

        return asdict(workload(self._engine))

    def limits(self) -> dict[str, float]:
        from modelkiln.engine.bench.measure import measure_limits

        return asdict(measure_limits(self._engine))

    def overhead(self) -> dict[str, float]:
        from modelkiln.engine.bench.measure import measure_overhead

        self.reset(0)
        return asdict(measure_overhead(self._engine, tokens=DECODE))

    def _open(self, prompt: Sequence[int]) -> None:
        tokens = self._length - len(prompt)
        self._streams.append(
            self._engine.stream(list(prompt), max_tokens=tokens, temperature=0.0, ignore_eos=True)
        )
