"""Taking batches through a graph's stages, with checkpoints on the way."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from modelkiln.contract import UnsupportedError, progress
from modelkiln.quantize.blocks import Floats, Matrix
from modelkiln.quantize.gptq.stages import Between, Program, Stage, State
from modelkiln.quantize.gptq.store import Arrays, Store
from modelkiln.quantize.tensors import not_finite

CHECKPOINT_SECONDS = 30.0
_CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class Walk:
    program: Program
    stages: list[Stage]
    pool: Executor

    def steps(
        self, title: str, states: list[State], store: Store, costs: Sequence[int]
    ) -> Iterator[tuple[int, Stage, Between]]:
        """The first stages, one for each of `costs`, less those before the store's checkpoint.

        `states` starts as the feeds, and is changed in place. The caller applies each stage to
        them, and then the step to the next stage.
        """
        if (start := _restore(states, store)) is None:
            start = 0
            states[:] = self.pool.map(Between(self.program, self.stages[0]), states)
        total, saved = sum(costs) or 1, time.monotonic()
        if start:
            progress.note(f"{title}: resuming at {sum(costs[:start]) / total:.0%}.")
        with progress.stage(title, total) as advance:
            advance(done := sum(costs[:start]))
            for index in range(start, len(costs)):
                if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                    _checkpoint(states, index, store)
                    saved = time.monotonic()
                    progress.note(f"{title}: {done / total:.0%}")
                onward = Between(self.program, self.stages[index + 1])
                yield index, self.stages[index], onward
                advance(costs[index])
                done += costs[index]


def move_on(
    stage: Stage,
    weights: list[Floats],
    after: Callable[[State], State],
    states: list[State],
    index: int,
) -> None:
    """In place, so that the old state is freed as soon as the new one is there."""
    states[index] = after(stage.apply(states[index], weights))


def once(store: Store, work: Callable[[], Arrays]) -> Arrays:
    """What the walk `work` gives, unless an earlier run has finished it."""
    if (arrays := store.load("result")) is None:
        store.save("result", arrays := work())
    else:
        progress.note(f"Using the finished work in {store.folder}.")
    store.drop(_CHECKPOINT)
    return arrays


def read(matrix: Matrix) -> Floats:
    """[outputs, inputs]"""
    weights = np.ascontiguousarray(matrix.weight.read(), np.float32)
    if not (finite := np.isfinite(weights).all(1)).all():
        raise not_finite(matrix.name, f" in output channel {finite.argmin()}")
    return weights


def checked(moments: Floats, stage: Stage) -> Floats:
    if not np.isfinite(moments).all():
        raise UnsupportedError(
            f"On the calibration data, the input of {stage.sites[0].module} holds NaN or infinity. "
            "Check the data and the model, or use --method rtn."
        )
    return moments


def _checkpoint(states: Sequence[State], index: int, store: Store) -> None:
    arrays = {f"{n} {key}": array for n, state in enumerate(states) for key, array in state.items()}
    store.save(_CHECKPOINT, arrays | {"place": np.array([index, len(states)])})


def _restore(states: list[State], store: Store) -> int | None:
    if (arrays := store.load(_CHECKPOINT)) is None:
        return None
    index, count = arrays.pop("place").tolist()
    states[:] = [{} for _ in range(count)]
    for key, array in arrays.items():
        number, _, name = key.partition(" ")
        states[int(number)][name] = array
    return int(index)
