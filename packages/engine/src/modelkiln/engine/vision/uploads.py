"""Images that a client sent: only bytes, in the web's formats, and not too many pixels."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from modelkiln.contract.errors import DamagedFileError, InputError, LimitError
from modelkiln.engine.extras import require
from modelkiln.engine.vision.extras import load_image

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's rarer decoders have had the faults, and some start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def decode_uploads(sources: Sequence[object], max_pixels: int) -> "list[Image]":
    """Every header is checked before any pixel is decoded."""
    require("PIL.Image")
    opened, pixels = [], 0
    for number, source in enumerate(sources, 1):
        opened.append(image := _open(source, f"Image {number}", max_pixels))
        if (pixels := pixels + image.width * image.height) > max_pixels:
            raise LimitError(
                f"Image {number} is {image.width:,} x {image.height:,}, which brings the prompt to "
                f"{pixels:,} pixels, over the limit of {max_pixels:,}. Scale it down."
            )
    try:
        return [load_image(image) for image in opened]
    except DamagedFileError as error:  # the client's fault, not that of the engine's files
        raise InputError(str(error)) from error


def _open(source: object, name: str, max_pixels: int) -> "Image":
    from PIL import Image

    if not isinstance(source, bytes):
        raise InputError(f"{name} must be a file's bytes, not of type {type(source).__name__}.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(io.BytesIO(source), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise LimitError(
            f"{name} is far over the limit of {max_pixels:,} pixels. Scale it down."
        ) from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{name} is not a readable PNG, JPEG, WebP or GIF file.") from error
