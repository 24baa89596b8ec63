"""The choices that shape a built bundle. Each is checked before any weights are downloaded."""

from dataclasses import asdict, dataclass
from typing import Any

from modelkiln.contract import InputError, LimitError, UnsupportedError
from modelkiln.export.architecture import Decoder
from modelkiln.export.vision.description import GridTower, VisionLanguage

DIALECTS = ("onnxruntime", "standard")
LAYOUTS = ("hub", "parts")

# The five parts exchange positions as fp16, which has every whole number up to this one.
_MAX_LENGTH = 2048


@dataclass(frozen=True)
class FixedSizes:
    """What the five parts fix at export. The defaults are those that existing apps assume."""

    max_length: int = 1024
    image_size: tuple[int, int] = (280, 280)  # height and width, after resizing
    image_position: int = 5  # how many tokens of the prompt precede the image
    input_size: tuple[int, int] | None = None  # before resizing; None is any

    def __post_init__(self) -> None:
        for name, least in (("max_length", 1), ("image_position", 0)):
            if not _is_whole(value := getattr(self, name), least):
                raise InputError(
                    f"{_flag(name)} must be a whole number of at least {least}, not {value!r}."
                )
        for name in ("image_size", "input_size"):
            if (value := getattr(self, name)) is not None and not _is_size(value):
                raise InputError(
                    f"{_flag(name)} must be a height and a width in pixels, not {value!r}."
                )
        if self.max_length > _MAX_LENGTH:
            raise LimitError(
                f"--max-length is {self.max_length}, but the five parts pass positions as fp16, "
                f"which is exact up to {_MAX_LENGTH}. Lower it, or use --layout hub."
            )

    def image_tokens(self, tower: GridTower) -> tuple[int, int]:
        """How many the image has, down and across."""
        (height, width), side = self.image_size, tower.patch * tower.merge
        if height % side or width % side:
            raise InputError(
                f"--image-size is {height} by {width}, but this model needs multiples of {side}."
            )
        return height // side, width // side


class ExportOptions:
    """`sizes` are the fields of `FixedSizes`, where None takes the default."""

    def __init__(self, dialect: str = "onnxruntime", layout: str = "hub", **sizes: Any) -> None:
        for name, value, choices in (("dialect", dialect, DIALECTS), ("layout", layout, LAYOUTS)):
            if value not in choices:
                raise InputError(
                    f"There is no {name} {value!r}. Choose one of: {', '.join(choices)}."
                )
        given = {name: value for name, value in sizes.items() if value is not None}
        if given and layout != "parts":
            raise InputError(
                f"{_flag(next(iter(given)))} is a setting of --layout parts, and the layout is "
                f"{layout}. Leave it out, or add --layout parts."
            )
        self.dialect, self.layout = dialect, layout
        self.sizes = FixedSizes(**given) if layout == "parts" else None

    def check(self, model: Decoder | VisionLanguage) -> None:
        """Raise if `model` cannot be written this way."""
        if self.sizes is None:
            return
        if not isinstance(model, VisionLanguage) or model.model_type != "qwen2_vl":
            found = model.model_type if isinstance(model, VisionLanguage) else "a text model"
            raise UnsupportedError(
                f"--layout parts is for qwen2_vl models, and this is {found}. Leave --layout out."
            )
        assert isinstance(model.tower, GridTower)
        down, across = self.sizes.image_tokens(model.tower)
        length, before = self.sizes.max_length, self.sizes.image_position
        if length > model.decoder.positions:
            raise LimitError(
                f"--max-length is {length}, but the model has {model.decoder.positions} positions "
                "(max_position_embeddings). Lower it."
            )
        if before + down * across >= length:
            raise LimitError(
                f"--max-length {length} leaves no room after an image of {down * across} tokens at "
                f"--image-position {before}. Raise it, or lower --image-size."
            )

    def recorded(self) -> dict[str, Any]:
        """As the manifest holds them."""
        sizes = asdict(self.sizes) if self.sizes else {}
        return {"dialect": self.dialect, "layout": self.layout} | sizes


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _is_whole(value: object, least: int) -> bool:
    return type(value) is int and least <= value < 1 << 31


def _is_size(value: object) -> bool:
    return (
        isinstance(value, tuple | list) and len(value) == 2 and all(_is_whole(n, 1) for n in value)
    )
