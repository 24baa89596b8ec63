"""What a family says about its decoder, and the config keys that the families share."""

from dataclasses import dataclass

from modelkiln.export.config import Config
from modelkiln.export.rope import Rope, read_rope

# Far above any real model's, these keep a mistyped size from exhausting memory.
_MAX_LAYERS = 1 << 12
_MAX_HEAD_DIM = 1 << 12
_MAX_ROTARY_VALUES = 1 << 29


@dataclass(frozen=True)
class Decoder:
    """A pre-norm decoder with RMS norms, rotary grouped-query attention and a SiLU-gated MLP."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    norm_epsilon: float
    rope: Rope
    tied: bool
    # For each layer, the number of positions that a token sees, its own included. None is all.
    windows: tuple[int | None, ...]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def read_decoder(
    config: Config, *, positions: int, kv_heads: int | None = None, head_dim: int | None = None
) -> Decoder:
    """The plain decoder of `config`. The keywords are the family's values for absent keys."""
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.unsupported("hidden_act", "Only silu is supported.")
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    stated = "num_key_value_heads" in config.values  # null means one for each head
    kv_heads = config.integer("num_key_value_heads", heads if stated else kv_heads or heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_dim = config.integer("head_dim", head_dim or hidden_size // heads)
    if head_dim % 8 or head_dim > _MAX_HEAD_DIM:
        raise config.unsupported(
            "head_dim" if "head_dim" in config.values else "num_attention_heads",
            f"That makes heads of size {head_dim}, and fused attention needs a multiple of 8, "
            f"up to {_MAX_HEAD_DIM}.",
        )
    positions = config.integer("max_position_embeddings", positions)
    if positions > (most := _MAX_ROTARY_VALUES // head_dim):
        raise config.unsupported(
            "max_position_embeddings", f"The rotary tables would pass 2 GiB. Lower it to {most}."
        )
    layers = config.integer("num_hidden_layers")
    if layers > _MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MAX_LAYERS}")
    return Decoder(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        positions=positions,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_dim, positions),
        tied=config.flag("tie_word_embeddings"),
        windows=(None,) * layers,
    )


def read_window(config: Config, default: int) -> int | None:
    """`sliding_window`, where null is no window and only an absent key takes the default."""
    if config.values.get("sliding_window", default) is None:
        return None
    return config.integer("sliding_window", default)


def read_windows(
    config: Config, window: int | None, *, first_sliding: int = 0
) -> tuple[int | None, ...]:
    """`window` for the layers that `layer_types` marks, or else from layer `first_sliding` on."""
    layers = config.integer("num_hidden_layers")
    kinds = config.texts("layer_types")
    if not kinds:
        return tuple(window if layer >= first_sliding else None for layer in range(layers))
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
