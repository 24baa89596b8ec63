"""Loading, resizing and normalising images (the `image` extra)."""

import io
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, UnidentifiedImageError

from modelkiln.contract import progress
from modelkiln.contract.errors import (
    DamagedFileError,
    InputError,
    LimitError,
    ModelkilnError,
    UnsupportedError,
)
from modelkiln.contract.textfiles import refuse_lfs_pointer

MAX_PIXELS = 1 << 27  # half a gigabyte once decoded

_URL = re.compile(r"[a-z][a-z0-9+.-]*://|data:", re.IGNORECASE)
_WHITE = (255, 255, 255, 255)
# What undoes each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(source: object) -> Image.Image:
    """A path, a file's bytes, a Pillow image or an array as upright 8-bit RGB, laid on white."""
    if isinstance(source, Image.Image):
        return _decoded(source, "The image")
    if isinstance(source, np.ndarray):
        return _decoded(_from_array(source, "The image array"), "The image array")
    if isinstance(source, bytes | bytearray | memoryview):
        return _decoded(io.BytesIO(source), f"The image of {len(source):,} bytes")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "An image is a path, a file's bytes, a Pillow image or a NumPy array, "
            f"not of type {type(source).__name__}."
        )
    name = os.fsdecode(source)
    if _URL.match(name):
        raise InputError(
            f"{name[:80]} is a URL, and modelkiln fetches no images. Save it, and name the file."
        )
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises on an unknown user
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read the image {name[:200]!r}: {reason}.") from error
    with file:
        refuse_lfs_pointer(path, file.peek(64))
        return _decoded(file, name)


def resize(image: Image.Image, height: int, width: int, resample: int) -> Image.Image:
    """`resample` is one of Pillow's filters, by the number that a preprocessor config gives."""
    return image.resize((width, height), Image.Resampling(resample))


def normalise(
    image: Image.Image, scale: float, mean: Sequence[float], std: Sequence[float]
) -> npt.NDArray[np.float32]:
    """(value * scale - mean) / std, as [3, height, width], rounded as transformers rounds it."""
    scaled = (np.arange(256) * scale).astype(np.float32)
    out = np.empty((3, image.height, image.width), np.float32)
    for channel, band in enumerate(image.split()):
        table = (scaled - np.float32(mean[channel])) / np.float32(std[channel])
        out[channel] = table[np.asarray(band)]
    return out


def _decoded(source: IO[bytes] | Image.Image, name: str) -> Image.Image:
    too_large = f"over the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = source if isinstance(source, Image.Image) else Image.open(source)
        if image.format == "EPS":  # Pillow would run it, in Ghostscript
            raise UnsupportedError(f"{name} is PostScript. Convert it to PNG or JPEG.")
        if image.width * image.height > MAX_PIXELS:
            raise LimitError(f"{name} is {image.width:,} x {image.height:,}, {too_large}")
        if not image.width * image.height:
            raise InputError(f"{name} is {image.width} x {image.height}, so it has no pixels.")
        # A phone's MPO is a photograph with a depth map or a preview behind it.
        if image is not source and image.format != "MPO" and getattr(image, "is_animated", False):
            progress.note(f"{name} has several frames. Only the first is used.")
        return _as_rgb(_upright(image), name)
    except (ModelkilnError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"{name} is {too_large}") from error
    except UnidentifiedImageError as error:
        raise DamagedFileError(
            f"{name} is not an image that Pillow can read. Convert it to PNG or JPEG."
        ) from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise DamagedFileError(
            f"{name} is truncated or damaged ({error}). Copy or save it again."
        ) from error


def _upright(image: Image.Image) -> Image.Image:
    """A copy without metadata. Pillow's `exif_transpose` writes the other tags out again, which
    fails on any that a camera gave the wrong type.
    """
    image.load()  # turns a TIFF, and finds a PNG's late tags
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = image.copy() if turn is None else image.transpose(turn)
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return image


def _as_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.mode != "F":
            _check_range(values, 65535, name)
            values = values.astype(np.uint16)
        clear = image.info.get("transparency")
        image = _from_array(values if clear is None else _whitened(values, clear), name)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _whitened(values: npt.NDArray[Any], clear: int) -> npt.NDArray[Any]:
    return np.where(values == clear, np.uint16(65535), values)


def _from_array(values: npt.NDArray[Any], name: str) -> Image.Image:
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if not values.size or values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"{name} has shape {list(values.shape)}, but should be [height, width] or "
            "[height, width, channels], with 1, 3 or 4 channels."
        )
    if values.dtype.kind == "f":
        _check_range(values, 1, name)
        values = np.rint(values * 255).astype(np.uint8)
    elif values.dtype == np.uint16:
        values = (values >> 8).astype(np.uint8)
    elif values.dtype != np.uint8:
        raise InputError(
            f"{name} holds {values.dtype}, but should hold uint8, uint16 or floats from 0 to 1."
        )
    return Image.fromarray(values)


def _check_range(values: npt.NDArray[Any], white: int, name: str) -> None:
    least, most = values.min(), values.max()
    if not 0 <= least <= most <= white:
        raise InputError(
            f"{name} has values from {least:g} to {most:g}, outside 0 to {white:,}. "
            "Convert it to 8 bits."
        )
