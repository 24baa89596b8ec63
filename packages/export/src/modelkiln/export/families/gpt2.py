"""GPT-2: learned positions, LayerNorm, an ungated MLP, and linears stored transposed."""

from modelkiln.export.architecture import (
    Decoder,
    Modules,
    check_head_dim,
    read_activation,
    read_layer_count,
)
from modelkiln.export.config import Config

_MODULES = Modules(
    embedding="wte",
    learned_positions="wpe",
    layers="h",
    final_norm="ln_f",
    attention="attn",
    before_attention="ln_1",
    before_mlp="ln_2",
    qkv=("c_attn",),
    attention_output="c_proj",
    mlp_inputs=("c_fc",),
    mlp_output="c_proj",
)


def describe(config: Config) -> Decoder:
    def spelt(usual: str, own: str) -> str:
        """transformers takes either name, and the usual one wins."""
        return usual if config.get(usual) is not None else own

    hidden_size = config.integer(spelt("hidden_size", "n_embd"))
    heads = config.integer(key := spelt("num_attention_heads", "n_head"))
    if hidden_size % heads:
        raise config.invalid(key, f"a divisor of the hidden size ({hidden_size})")
    check_head_dim(config, key, head_dim := hidden_size // heads)
    layers = read_layer_count(config, spelt("num_hidden_layers", "n_layer"))
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx")
    return Decoder(
        vocab_size=config.integer("vocab_size", 50_257),
        hidden_size=hidden_size,
        mlp_size=config.integer("n_inner", 4 * hidden_size),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        positions=config.integer(spelt("max_position_embeddings", "n_positions"), 1024),
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        activation=read_activation(config, "activation_function", "gelu_new"),
        ropes=(None,) * layers,
        windows=(None,) * layers,
        score_scales=tuple(scale / (layer + 1 if by_depth else 1) for layer in range(layers)),
        prefix="transformer",
        modules=_MODULES,
        transposed=True,
        norm="layer",
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )
