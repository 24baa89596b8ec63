"""What a family says about its decoder, and the config keys that the families share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from modelkiln.export.config import Config
from modelkiln.export.rope import PLAIN_RULES, Rope, RopeRules, read_rope

Activation = Literal["silu", "gelu", "gelu_tanh"]

# By transformers' names.
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}

# Far above any real model's, these keep a mistyped size from exhausting memory.
_MAX_LAYERS = 1 << 12
_MAX_HEAD_DIM = 1 << 12
_MAX_ROTARY_VALUES = 1 << 29
_MAX_POSITIONS = 1 << 24  # fp32 counts no further


@dataclass(frozen=True)
class Modules:
    """The checkpoint's names for the modules. None is a module that the family lacks."""

    # Under the decoder's prefix.
    embedding: str = "embed_tokens"
    learned_positions: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"
    # Under a layer.
    attention: str = "self_attn"
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    # Under a layer's attention or MLP. One name in place of several is a fused linear.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_output: str = "o_proj"
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    mlp_output: str = "down_proj"


@dataclass(frozen=True)
class Decoder:
    """A causal transformer with grouped-query attention. The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    norm_epsilon: float
    tied: bool
    activation: Activation
    # These three have an entry for each layer.
    ropes: tuple[Rope | None, ...]
    windows: tuple[int | None, ...]  # how many positions a token sees, its own included, or all
    score_scales: tuple[float, ...]

    prefix: str = "model"  # of every module but the head
    modules: Modules = field(default_factory=Modules)
    transposed: bool = False  # the layers' linears are stored [inputs, outputs]
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm: Literal["head", "whole"] | None = None
    gated: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    update_scale: float = 1.0  # of what attention and the MLP add to the residual
    logit_scale: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_decoder(
    config: Config,
    *,
    positions: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    epsilon: float = 1e-6,
    tied: bool = False,
    activation: Activation | None = None,
    rope: RopeRules = PLAIN_RULES,
) -> Decoder:
    """The plain decoder of `config`. The keywords are the family's values for absent keys.

    A family that passes `activation` has read it from a key of its own.
    """
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    stated = "num_key_value_heads" in config.values  # null means one for each head
    kv_heads = config.integer("num_key_value_heads", heads if stated else kv_heads or heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_dim = config.integer("head_dim", head_dim or hidden_size // heads)
    check_head_dim(
        config, "head_dim" if "head_dim" in config.values else "num_attention_heads", head_dim
    )
    positions = config.integer("max_position_embeddings", positions)
    if positions > (most := min(_MAX_ROTARY_VALUES // head_dim, _MAX_POSITIONS)):
        raise config.unsupported(
            "max_position_embeddings", f"The rotary tables would be too long. Lower it to {most}."
        )
    layers = read_layer_count(config)
    return Decoder(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        positions=positions,
        norm_epsilon=config.number("rms_norm_eps", epsilon),
        tied=config.flag("tie_word_embeddings", tied),
        activation=activation or read_activation(config, "hidden_act", "silu"),
        ropes=(read_rope(config, head_dim, positions, rope),) * layers,
        windows=(None,) * layers,
        score_scales=(head_dim**-0.5,) * layers,
    )


def check_head_dim(config: Config, key: str, head_dim: int) -> None:
    """`key` is the one that set it."""
    if head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
        raise config.unsupported(
            key,
            f"That makes heads of size {head_dim}, and it must be even, up to {_MAX_HEAD_DIM}.",
        )


def read_layer_count(config: Config, key: str = "num_hidden_layers") -> int:
    layers = config.integer(key)
    if layers > _MAX_LAYERS:
        raise config.invalid(key, f"at most {_MAX_LAYERS}")
    return layers


def read_activation(config: Config, key: str, default: str) -> Activation:
    activation = _ACTIVATIONS.get(config.text(key, default))
    if activation is None:
        raise config.unsupported(key, f"The supported activations are {', '.join(_ACTIVATIONS)}.")
    return activation


def read_window(config: Config, default: int | None) -> int | None:
    """`sliding_window`, where null is no window and only an absent key takes the default."""
    return (
        None
        if config.is_off("sliding_window", default)
        else config.integer("sliding_window", default)
    )


def read_cap(config: Config, key: str, default: float | None) -> float | None:
    """A soft cap, where null is none and only an absent key takes the default."""
    return None if config.is_off(key, default) else config.number(key, default)


def read_windows(
    config: Config, window: int | None, slides: Callable[[int], bool] = lambda _layer: True
) -> tuple[int | None, ...]:
    """`window` for the layers that `layer_types` marks, or else for those that `slides` picks."""
    layers = read_layer_count(config)
    kinds = config.texts("layer_types")
    if not kinds:
        return tuple(window if slides(layer) else None for layer in range(layers))
    if len(kinds) != layers:
        raise config.invalid("layer_types", f"a list of {layers}, one for each layer")
    windows = {"full_attention": None, "sliding_attention": window}
    if unknown := [kind for kind in kinds if kind not in windows]:
        raise config.unsupported(
            "layer_types", f"{unknown[0]} is not supported, only {' and '.join(windows)}."
        )
    if window is None and "sliding_attention" in kinds:
        raise config.invalid("layer_types", "all full_attention while the sliding window is off")
    return tuple(windows[kind] for kind in kinds)
