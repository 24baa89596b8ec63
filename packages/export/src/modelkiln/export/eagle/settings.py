"""What a training run learns from, and for how long."""

import math
from dataclasses import dataclass

from modelkiln.export.eagle.texts import Entry

_EPOCHS = 6


@dataclass(frozen=True)
class Lesson:
    """What a resumed run must have in common with the first."""

    entries: list[Entry] | None  # None: the base writes `tokens` of text, in answer to any prompts
    prompts: list[str] | None
    tokens: int
    layers: list[int]
    seed: int


@dataclass(frozen=True)
class Budget:
    """For fitting, over all of a run's sittings. Whichever runs out first ends it."""

    steps: int | None
    minutes: float | None

    def steps_for(self, epoch: int) -> float:
        return self.steps or (math.inf if self.minutes else _EPOCHS * epoch)

    def share(self, step: int, steps: float, seconds: float) -> float:
        return max(step / steps, seconds / (60 * (self.minutes or math.inf)))
