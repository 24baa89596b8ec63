"""What a family of models says about an image: its place in the prompt, and its encoder inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from modelkiln.engine.vision.settings import Configs

if TYPE_CHECKING:
    import numpy.typing as npt
    from PIL.Image import Image

Feeds = dict[str, "npt.NDArray[Any]"]


@dataclass(frozen=True)
class Layout:
    """Follows from an image's size alone, so limits are checked before any work on its pixels."""

    text: str  # takes the place of the template's one image token
    features: int  # image tokens in `text`; the encoder gives an embedding for each
    full: int  # what `features` would be without a limit of the user's
    passes: int  # through the encoder
    columns: int | None = None  # for M-RoPE: the features are a grid of this width, row by row


class Tiling(Protocol):
    token: str  # stands for an image in the template, and for each feature in the prompt
    processor_types: tuple[str, ...]  # how transformers' names for the image processor start
    least_features: int  # that an image can be scaled down to
    most_tokens: int  # that the text of a layout can come to

    def __init__(self, configs: Configs, max_features: int | None) -> None: ...

    def layout(self, height: int, width: int) -> Layout: ...

    def feeds(self, image: "Image") -> Iterator[Feeds]:
        """The encoder's inputs for each pass. Their outputs, joined, are the image's features."""
        ...
