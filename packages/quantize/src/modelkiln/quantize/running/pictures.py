"""Images as a model's input, prepared as its preprocessor_config.json says."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract import InputError, UnsupportedError
from modelkiln.contract.textfiles import read_json
from modelkiln.quantize.running.sessions import Array

CONFIG = "preprocessor_config.json"

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_BILINEAR = 2
_USUAL_SIDE, _MOST_SIDE = 224, 4096
_MOST_FACTOR = 1e6  # of a scale, a mean or a deviation, so that pixels stay within float32
_WARPED_FROM = 384  # ConvNeXt's processor crops only below this size
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_REFUSED = ("do_pad", "do_image_splitting", "do_thumbnail", "rescale_offset")

Size = tuple[int, int]  # height, width


def image_files(folder: Path) -> list[Path]:
    """In every subfolder too, but not hidden files, such as those that macOS adds to archives."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in _SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise InputError(f"{folder} holds no image ({', '.join(sorted(_SUFFIXES))}).")
    return files


def channel_axis(value: ir.Value) -> int | None:
    """1 or 3 if `value` can be a batch of RGB images."""
    axes = list(value.shape or ())
    if len(axes) != 4:
        return None
    if axes[1] == 3 or (value.name == "pixel_values" and not isinstance(axes[1], int)):
        return 1
    return 3 if axes[3] == 3 else None


@dataclass(frozen=True)
class Preprocessor:
    resized: Size | int | None  # one number is the shorter side
    crop: Size | None
    resample: int
    scale: float
    mean: list[float]
    std: list[float]
    flipped: bool  # to BGR
    channels_last: bool
    origin: str

    @classmethod
    def of(cls, folder: Path, value: ir.Value) -> "Preprocessor":
        last, axes = channel_axis(value) == 3, list(value.shape or ())
        height, width = (
            n if isinstance(n, int) else _USUAL_SIDE for n in axes[2 - last : 4 - last]
        )
        config: dict[str, Any]
        if (file := folder / CONFIG).is_file():
            config, origin = read_json(file), f"prepared as {CONFIG} says"
        else:
            config = {"size": max(height, width), "crop_size": [height, width], **_IMAGENET}
            config["do_center_crop"] = True
            origin = f"with ImageNet's mean and deviation, as there is no {CONFIG}"
        if value.dtype == ir.DataType.UINT8:
            config, origin = config | {"do_rescale": False, "do_normalize": False}, "as bytes"
        if key := next((key for key in _REFUSED if config.get(key)), None):
            raise UnsupportedError(
                f"{file} sets {key}, which modelkiln does not do. Give the inputs as an .npz file."
            )
        try:
            normalised = config.get("do_normalize", "image_mean" in config)
            mean, std = (config["image_mean"], config["image_std"]) if normalised else (0, 1)
            scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", 1) else 1
            return cls(
                *_sizes(config, (height, width)),
                range(6).index(config.get("resample", _BILINEAR)),
                _by_channel(float(scale), 1 / _MOST_FACTOR)[0],
                _by_channel(mean, -_MOST_FACTOR),
                _by_channel(std, 1 / _MOST_FACTOR),
                bool(config.get("do_flip_channel_order")),
                last,
                origin,
            )
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(
                f"{file} gives no size, filter, mean and deviation that modelkiln can read "
                f"({error!r}). Mend it, or give the inputs as an .npz file."
            ) from error

    def __call__(self, source: Path | Array) -> Array:
        """A batch of one."""
        try:
            from modelkiln.contract import images
        except ImportError:
            raise UnsupportedError(
                "Reading images needs Pillow. Install it: pip install pillow."
            ) from None
        image, size = images.load_image(source), self.resized
        if isinstance(size, int):
            short = min(image.size)
            size = (int(size * image.height / short), int(size * image.width / short))
        if size is not None:
            image = images.resize(image, *size, self.resample)
        if self.crop is not None:
            top, left = (image.height - self.crop[0]) // 2, (image.width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        pixels = images.normalise(image, self.scale, self.mean, self.std)
        pixels = pixels[::-1] if self.flipped else pixels
        return np.ascontiguousarray(pixels.transpose(1, 2, 0) if self.channels_last else pixels)[
            None
        ]


def made_up_image(seed: int, side: int = 256) -> Array:
    """Overlapping discs of all sizes. Unlike noise, that has the edges and spectrum of a photo."""
    random, count = np.random.default_rng(seed), 400
    radii = np.sort(side / 2 / np.sqrt(random.uniform(1, count, count)))[::-1]
    rows, columns = np.ogrid[:side, :side]
    image = np.full((side, side, 3), random.random(3))
    for radius, (y, x) in zip(radii, random.uniform(0, side, (count, 2)), strict=True):
        colour = 0.7 * random.random() + 0.3 * random.random(3)
        image[(rows - y) ** 2 + (columns - x) ** 2 < radius**2] = colour
    return np.asarray(np.clip(image + random.normal(0, 0.02, image.shape), 0, 1))


def _sizes(config: dict[str, Any], declared: Size) -> tuple[Size | int | None, Size | None]:
    size = config.get("size", declared)
    crop = _pair(config["crop_size"]) if config.get("do_center_crop") else None
    if not config.get("do_resize", True):
        return None, crop
    short = size.get("shortest_edge") if isinstance(size, dict) else None
    if isinstance(size, int) and (crop or config.get("crop_pct")):
        short = size
    if short is None:
        return _pair(size), crop
    short = _pair(short)[0]
    if not config.get("crop_pct") or crop:
        return short, crop
    if short >= _WARPED_FROM:
        return (short, short), None
    return _pair(math.floor(short / config["crop_pct"]))[0], (short, short)


def _pair(size: Any) -> Size:
    if isinstance(size, dict):
        size = (size["height"], size["width"])
    height, width = map(int, (size, size) if isinstance(size, int) else size)
    if min(height, width) < 1 or max(height, width) > _MOST_SIDE:
        raise ValueError(f"a size of {size}, where the limit is {_MOST_SIDE:,}")
    return height, width


def _by_channel(given: Any, least: float) -> list[float]:
    values: list[float] = np.broadcast_to(np.array(given, float), 3).tolist()
    if not all(least <= value <= _MOST_FACTOR for value in values):
        raise ValueError(f"{given} is not from {least:g} to {_MOST_FACTOR:g}")
    return values
