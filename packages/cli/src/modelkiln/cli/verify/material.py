"""The text and the image to verify on: the user's, or ours."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelkiln.cli.verify.recording import Array

PARAGRAPH = (
    "A kiln is an oven that turns soft clay into pottery. The potter stacks the shelves in the "
    "evening, lights a small fire, and lets the heat rise slowly through the night, because any "
    "water left in the clay would crack it. By noon the chamber has reached 1,200 degrees, and "
    "the glaze has melted into glass."
)
CONTINUATION = (
    " Then the door stays shut for two days, until the pots are cool enough to be taken out."
)
QUESTION = "What does this picture show?"


@dataclass(frozen=True)
class Request:
    prompt: str | None = None
    images: tuple[Path, ...] = ()
    inputs: Path | None = None

    @property
    def pictured(self) -> str:
        return ", ".join(image.name for image in self.images) or "a drawing"


def drawing(height: int = 360, width: int = 480) -> Array:
    """A house on a hill under the sun, with grain. Unlike noise, it has a photograph's edges."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    picture = np.stack([0.3 + 0.5 * y, 0.55 + 0.35 * y, 0.95 - 0.05 * y], axis=-1)
    from_middle = np.abs(x - 0.35)
    shapes = (
        (np.hypot((x - 0.8) * width / height, y - 0.2) < 0.1, (1.0, 0.85, 0.2)),
        (y > 0.7 + 0.06 * np.sin(6 * x), (0.2, 0.55, 0.2)),
        ((from_middle < 0.14) & (y > 0.5) & (y < 0.82), (0.85, 0.8, 0.7)),
        ((y > 0.28 + 1.2 * from_middle) & (y <= 0.5), (0.6, 0.15, 0.1)),
        ((from_middle < 0.03) & (y > 0.64) & (y < 0.82), (0.3, 0.2, 0.1)),
    )
    for inside, colour in shapes:
        picture[inside] = colour
    picture += np.random.default_rng(0).normal(0, 0.03, picture.shape)
    return np.asarray(np.clip(picture, 0, 1))
