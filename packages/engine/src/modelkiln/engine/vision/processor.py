"""From chat messages with images to token ids, rotary positions and the encoder's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.engine.limits import check_limit
from modelkiln.engine.sequence import Position
from modelkiln.engine.text.content import Tools, images_in, texts_in
from modelkiln.engine.text.escaping import AUTHORS
from modelkiln.engine.text.tokenizer import Tokenizer
from modelkiln.engine.vision.extras import load_image
from modelkiln.engine.vision.idefics3 import Idefics3
from modelkiln.engine.vision.qwen2_vl import Qwen2VL
from modelkiln.engine.vision.settings import Configs
from modelkiln.engine.vision.tiling import Layout, Tiling

if TYPE_CHECKING:
    from PIL.Image import Image

# By the model_type of config.json.
FAMILIES: dict[str, type[Tiling]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen2VL,
}


@dataclass(frozen=True)
class Picture:
    image: "Image"
    layout: Layout
    places: list[int]  # of its features among the prompt's tokens


@dataclass(frozen=True)
class Prepared:
    ids: list[int]
    pictures: list[Picture]

    def positions(self) -> list[Position]:
        """Time, row and column for each token, and then for the first token of the answer.

        Text counts on all three axes. A grid starts where the text has got to, and the text goes
        on after its longer side.
        """
        found: list[Position] = []
        at = 0

        def count_to(end: int) -> int:
            stop = at + end - len(found)
            found.extend((step, step, step) for step in range(at, stop))
            return stop

        for picture in self.pictures:
            if columns := picture.layout.columns:
                at, rows = count_to(picture.places[0]), picture.layout.features // columns
                found += [(at, at + y, at + x) for y in range(rows) for x in range(columns)]
                at += max(rows, columns)
        count_to(len(self.ids) + 1)
        return found


class Processor:
    """Reads a checkpoint's, a bundle's or an engine's folder, and needs it no more."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer | None, max_image_tokens: int | None = None
    ) -> None:
        if max_image_tokens is not None:
            check_limit("max_image_tokens", max_image_tokens)
        if tokenizer is None:
            raise InputError(
                f"{folder} has no tokenizer.json, which a model needs to place images in a "
                "prompt. Copy it from the model's repository."
            )
        configs = Configs.read(folder)
        self.tiling = _read_tiling(configs, max_image_tokens)
        if max_image_tokens is not None and max_image_tokens < self.tiling.least_features:
            raise InputError(
                f"max_image_tokens is {max_image_tokens}, but this model gives an image at least "
                f"{self.tiling.least_features}."
            )
        self._tokenizer = tokenizer
        self._token_id = tokenizer.token_id(self.tiling.token)
        configured = configs.model.take("image_token_id", self._token_id)
        if self._token_id is None or configured != self._token_id:
            raise DamagedFileError(
                f"image_token_id in {configs.model.path} is {configured}, but the tokenizer's id "
                f"for {self.tiling.token} is {self._token_id}. Take both from the same model."
            )

    def prepare(
        self, messages: Sequence[Mapping[str, Any]], tools: Tools | None = None
    ) -> Prepared:
        token = self.tiling.token
        first, *rest = self._tokenizer.render_chat(messages, tools).split(token)
        for text in texts_in([message for message in messages if message["role"] in AUTHORS]):
            self.check_text(text)
        sources = images_in(messages)
        if len(rest) != len(sources):
            raise InputError(
                f"The messages hold {len(sources)} image(s), but the model's chat template wrote "
                f"{token} {len(rest)} time(s). Put images in the user's messages, and check that "
                "the template is the one of the model's processor."
            )
        images = [load_image(source) for source in sources]
        layouts = [self.tiling.layout(image.height, image.width) for image in images]
        parts = (layout.text + after for layout, after in zip(layouts, rest, strict=True))
        ids = self._tokenizer.encode_rendered(first + "".join(parts))
        places = [at for at, found in enumerate(ids) if found == self._token_id]
        if len(places) != sum(layout.features for layout in layouts):
            raise DamagedFileError(
                f"The tokenizer does not keep {token} as one token. "
                "Check split_special_tokens in tokenizer_config.json."
            )
        pictures = []
        for image, layout in zip(images, layouts, strict=True):
            pictures.append(Picture(image, layout, places[: layout.features]))
            del places[: layout.features]
        return Prepared(ids, pictures)

    def check_text(self, text: str) -> None:
        if self.tiling.token in text:
            raise InputError(
                f"The prompt's text holds {self.tiling.token}, which this model keeps for an "
                'image. Remove it, and pass images with --image or as {"type": "image", '
                '"image": ...} in a message.'
            )


def _read_tiling(configs: Configs, max_features: int | None) -> Tiling:
    model_type = configs.model.take("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(
            f"model_type in {configs.model.path} is {model_type!r}, but the engine prepares "
            f"images only for {', '.join(FAMILIES)}."
        )
    tiling = FAMILIES[model_type](configs, max_features)
    kind = configs.image.take("image_processor_type")
    if kind is not None and not str(kind).startswith(tiling.processor_types):
        configs.image.refuse("image_processor_type", kind)
    configs.image.finish()
    return tiling
