"""Reading an image, for which Pillow may be missing."""

from typing import TYPE_CHECKING

from modelkiln.engine.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image


def load_image(source: object) -> "Image":
    require("PIL.Image")
    from modelkiln.contract import images

    return images.load_image(source)
