"""A folder's image processor config. Every key in it is honoured, or refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.textfiles import read_json

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    from PIL.Image import Image

LANCZOS, BICUBIC = 1, 3
_FILTERS = range(6)
_MOST_TOKENS = 1 << 18
_MOST_FACTOR = 1e6  # of a scale, a mean or a deviation, so that pixels stay within float32

# These say how transformers holds its tensors, or act only on a step that is off.
_INERT = {
    "crop_size",
    "data_format",
    "default_to_square",
    "device",
    "disable_grouping",
    "do_pad",  # tiles are all of one size
    "input_data_format",
    "processor_class",
    "return_row_col_info",
    "return_tensors",
    "video_sampling",
    "vision_token_id",
}
_FIXED = {"do_center_crop": False, "do_convert_rgb": True, "do_resize": True}

Colour = tuple[float, ...]


class Settings:
    """Remembers which keys were asked for, so that `finish` can refuse the rest."""

    def __init__(self, values: object, path: Path, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise DamagedFileError(f"{prefix[:-1]} in {path} should be an object, not {values!r}.")
        self.path, self._prefix = path, prefix
        self._unread = {key: value for key, value in values.items() if value is not None}

    def take(self, key: str, default: Any = None) -> Any:
        return self._unread.pop(key, default)

    def count(self, key: str, default: int, most: int = 1 << 40) -> int:
        value = self.take(key, default)
        if type(value) is not int or not 1 <= value <= most:
            self._wrong(key, value, f"a whole number from 1 to {most:,}")
        return value

    def flag(self, key: str) -> bool:
        value = self.take(key, True)
        if type(value) is not bool:
            self._wrong(key, value, "true or false")
        return value

    def numbers(self, key: str, default: float | Colour, size: int, positive: bool) -> Colour:
        value = self.take(key, default)
        found = tuple(value) if isinstance(value, list | tuple) else (value,) * size
        least = 1 / _MOST_FACTOR if positive else -_MOST_FACTOR
        if len(found) != size or not all(
            type(number) in (int, float) and least <= number <= _MOST_FACTOR for number in found
        ):
            kind = f"a {'positive ' * positive}number from {least:g} to {_MOST_FACTOR:g}"
            self._wrong(key, value, kind if size == 1 else f"{kind} for each of {size} channels")
        return found

    def section(self, key: str) -> "Settings":
        return Settings(self.take(key, {}), self.path, f"{self._prefix}{key}.")

    def same_as_model(self, key: str, expected: int) -> None:
        """A size that the vision encoder fixes, and that the processor may only repeat."""
        if (value := self.count(key, expected)) != expected:
            raise UnsupportedError(
                f"{self._prefix}{key} in {self.path} is {value}, but the vision encoder needs "
                f"{expected}. Correct it."
            )

    def refuse(self, key: str, value: object) -> NoReturn:
        raise UnsupportedError(
            f"{self.path} sets {self._prefix}{key} to {value!r}, which modelkiln cannot honour. "
            "Correct it, or remove it if the model works without it."
        )

    def check_enlarging(self, tokens: int) -> None:
        """`tokens` is what these settings would enlarge even a small image to."""
        if tokens > _MOST_TOKENS:
            raise UnsupportedError(
                f"The sizes in {self.path} enlarge an image to {tokens:,} tokens, and the limit "
                f"is {_MOST_TOKENS:,}. Correct them."
            )

    def finish(self) -> None:
        for key, value in self._unread.items():
            if key not in _INERT and _FIXED.get(key) is not value:
                self.refuse(key, value)

    def _wrong(self, key: str, value: object, wanted: str) -> NoReturn:
        raise DamagedFileError(
            f"{self._prefix}{key} in {self.path} should be {wanted}, not {value!r}."
        )


@dataclass(frozen=True)
class Configs:
    """What a family reads: the model's config, its processor's, and its image processor's."""

    model: Settings
    processor: Settings
    image: Settings

    @classmethod
    def read(cls, folder: Path) -> "Configs":
        """Newer checkpoints nest the image processor's config in the processor's, which wins."""
        outer, inner = folder / "processor_config.json", folder / "preprocessor_config.json"
        values = read_json(outer) if outer.exists() else {}
        processor = Settings(values, outer)
        if values.get("image_processor") is not None:
            image = processor.section("image_processor")
        elif inner.exists():
            image = Settings(read_json(inner), inner)
        else:
            raise InputError(
                f"{folder} has no {inner.name}, which says how to prepare an image. "
                "Copy it from the model's repository."
            )
        model = folder / "config.json"
        return cls(Settings(read_json(model), model), processor, image)


@dataclass(frozen=True)
class Pixels:
    """The settings that all families share."""

    resample: int
    scale: float
    mean: Colour
    std: Colour

    @classmethod
    def read(cls, settings: Settings, resample: int, mean: Colour, std: Colour) -> "Pixels":
        """The other arguments are the family's defaults."""
        resample = settings.take("resample", resample)
        if type(resample) is not int or resample not in _FILTERS:
            settings.refuse("resample", resample)
        (scale,) = settings.numbers("rescale_factor", 1 / 255, 1, positive=True)
        mean = settings.numbers("image_mean", mean, 3, positive=False)
        std = settings.numbers("image_std", std, 3, positive=True)
        if not settings.flag("do_normalize"):
            mean, std = (0, 0, 0), (1, 1, 1)
        return cls(resample, scale if settings.flag("do_rescale") else 1, mean, std)

    def resize(self, image: "Image", height: int, width: int) -> "Image":
        from modelkiln.contract.images import resize

        return resize(image, height, width, self.resample)

    def normalise(self, image: "Image") -> "npt.NDArray[np.float32]":
        from modelkiln.contract.images import normalise

        return normalise(image, self.scale, self.mean, self.std)
