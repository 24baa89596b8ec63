"""The sizes of the inputs on which a graph is compared."""

from collections.abc import Iterator
from dataclasses import replace

from modelkiln.contract.onnx_samples import Trial

# A prefill, a step and a chunk. GroupQueryAttention takes the last only in a batch of 1.
TRIALS = (
    Trial(2, 5, 0, 64, (1, 4, 6)),
    Trial(3, 1, 7, 32, (1, 2, 2)),
    Trial(1, 3, 4, 96, (1, 6, 4)),
)


def attempts(trial: Trial) -> Iterator[Trial]:
    """The trial, and then plainer ones for a graph that has constraints it does not declare."""
    yield trial
    yield (trial := replace(trial, spread=0))
    yield (trial := replace(trial, batch=1))
    yield replace(trial, side=trial.side * 4)  # for a tower that merges patches
    yield replace(trial, tokens=trial.tokens * 32, side=224)
    yield replace(trial, tokens=1, side=224)
    yield replace(trial, tokens=trial.tokens * 1600, side=224)  # audio
