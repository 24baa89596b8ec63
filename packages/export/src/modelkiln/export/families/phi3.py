"""Phi-3, Phi-3.5 and Phi-4: fused linears, partial rotation and LongRoPE."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, Modules, read_decoder, read_window
from modelkiln.export.config import Config
from modelkiln.export.rope import RopeRules

_ROPE = RopeRules(
    trained_positions=4096, aliases={"su": "longrope", "yarn": "longrope"}, partial=True
)


def describe(config: Config) -> Decoder:
    decoder = read_decoder(config, positions=4096, epsilon=1e-5, rope=_ROPE)
    return replace(
        decoder,
        modules=Modules(qkv=("qkv_proj",), mlp_inputs=("gate_up_proj",)),
        windows=(read_window(config, None),) * decoder.layers,
    )
