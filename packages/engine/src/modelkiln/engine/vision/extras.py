"""The libraries that only images need."""

from importlib import import_module
from typing import TYPE_CHECKING

from modelkiln.contract.errors import UnsupportedError

if TYPE_CHECKING:
    from PIL.Image import Image

# Each module's distribution, and the extra that brings it.
_EXTRAS = {"PIL.Image": ("pillow", "image"), "onnxruntime": ("onnxruntime", "onnxruntime")}


def require(module: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        name, extra = _EXTRAS[module]
        raise UnsupportedError(
            f"Images need {name}, which cannot be imported ({error}). Run `pip install {name}`, "
            f"or install modelkiln-engine with its `{extra}` extra."
        ) from error


def load_image(source: object) -> "Image":
    require("PIL.Image")
    from modelkiln.contract import images

    return images.load_image(source)
