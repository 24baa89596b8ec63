"""OLMo 2: each norm follows its block, and q and k are normalised across all their heads."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, Modules, read_decoder
from modelkiln.export.config import Config
from modelkiln.export.families import llama

_MODULES = Modules(
    before_attention=None,
    after_attention="post_attention_layernorm",
    before_mlp=None,
    after_mlp="post_feedforward_layernorm",
)


def describe(config: Config) -> Decoder:
    decoder = read_decoder(config, positions=2048, epsilon=1e-5)
    return replace(llama.with_attention_bias(decoder, config), modules=_MODULES, qk_norm="whole")
