"""What a vision-language family says about its model, and the config keys that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from modelkiln.export.architecture import Activation, Decoder, read_activation, read_layer_count
from modelkiln.export.config import Config

# Far above any real tower's, this keeps a mistyped size from exhausting memory.
_MAX_SIZE = 1 << 16


@dataclass(frozen=True)
class Blocks:
    """A stack of pre-norm transformer blocks, with a bias on every linear."""

    depth: int
    width: int
    heads: int
    mlp_size: int
    activation: Activation | Literal["quick_gelu"]
    norm_epsilon: float = 1e-6
    rms_norm: bool = False  # or else LayerNorm
    gated: bool = False

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class TileTower:
    """SigLIP over square tiles, with learned positions and a pixel shuffle."""

    blocks: Blocks
    channels: int
    patch: int  # pixels on a side
    side: int  # of the table of positions, in patches
    merge: int  # patches on a side of one token


@dataclass(frozen=True)
class GridTower:
    """Qwen's tower, over images of any size, with rotary positions in two axes."""

    blocks: Blocks
    channels: int
    patch: int
    frames: int  # in one patch; a still image is repeated
    merge: int
    theta: float
    grid_input: str  # the name that transformers.js gives the images' sizes
    window: int = 0  # patches on a side
    windowed: frozenset[int] = frozenset()  # the blocks that attend within windows


@dataclass(frozen=True)
class VisionLanguage:
    model_type: str
    decoder: Decoder  # its prefix is the one that transformers has in memory
    tower: TileTower | GridTower
    # The bundle's config.json: the checkpoint's, with what its readers take no default for.
    config: Mapping[str, Any]


def section(config: Config, key: str, defaults: Mapping[str, Any]) -> Config:
    """Published configs leave out of a section every key that has its class's default."""
    return Config(config.path, {**defaults, **config.section(key).values}, f"{key}.")


def read_size(config: Config, key: str) -> int:
    if config.integer(key) > _MAX_SIZE:
        raise config.invalid(key, f"at most {_MAX_SIZE}")
    return config.integer(key)


def read_blocks(
    config: Config, *, depth: str, width: str, heads: str, mlp_size: int, multiple: int = 1
) -> Blocks:
    """The first three keywords name keys. A head's size must be a multiple of `multiple`."""
    size, count = read_size(config, width), config.integer(heads)
    if size % (count * multiple):
        rule = f", leaving a multiple of {multiple}" if multiple > 1 else ""
        raise config.invalid(heads, f"a divisor of {width} ({size}){rule}")
    if config.integer("head_dim", size // count) != size // count:
        raise config.invalid("head_dim", f"{width} / {heads} ({size // count})")
    quick = config.get("hidden_act") == "quick_gelu"
    activation = "quick_gelu" if quick else read_activation(config, "hidden_act", "")
    return Blocks(read_layer_count(config, depth), size, count, mlp_size, activation)
