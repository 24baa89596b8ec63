"""The image preprocessor's settings, wherever the checkpoint keeps them."""

from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.contract.textfiles import read_json
from modelkiln.export.config import Config
from modelkiln.export.layout import present
from modelkiln.export.vision.description import GridTower

PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"

# What Qwen's preprocessor takes for absent keys.
_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_DEVIATION = [0.26862954, 0.26130258, 0.27577711]
_BYTE = 255
_LARGEST = 1e30  # well within fp32


class Normalisation(NamedTuple):
    """For each channel, of pixels from 0 to 1."""

    mean: list[float]
    deviation: list[float]


def read_preprocessor(folder: Path) -> Config:
    """Empty if there is none. transformers 5 saves it inside the processor's, and prefers that."""
    if present(folder, [_PROCESSOR]):
        path = folder / _PROCESSOR
        if (nested := Config(path, read_json(path)).section("image_processor")).values:
            return nested
    path = folder / PREPROCESSOR
    return Config(path, read_json(path) if present(folder, [PREPROCESSOR]) else {})


def read_normalisation(config: Config, tower: GridTower) -> Normalisation:
    def by_channel(key: str, default: list[float]) -> list[float]:
        value = config.get(key, default)
        values = value if isinstance(value, list) else [value] * tower.channels
        if len(values) != tower.channels or not all(_is_finite(number) for number in values):
            raise config.invalid(key, f"a number, or a list of {tower.channels}")
        return values

    mean, deviation = [0.0] * tower.channels, [1.0] * tower.channels
    if config.flag("do_normalize", True):
        mean, deviation = (
            by_channel("image_mean", _CLIP_MEAN),
            by_channel("image_std", _CLIP_DEVIATION),
        )
        if min(deviation) <= 0:
            raise config.invalid("image_std", "above 0")
    # The preprocessor starts from bytes.
    scale = config.number("rescale_factor", 1 / _BYTE) if config.flag("do_rescale", True) else 1
    scale *= _BYTE
    return Normalisation([n / scale for n in mean], [n / scale for n in deviation])


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST
