"""SmolLM3: Llama with no rotation in every fourth layer."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_decoder, read_window, read_windows
from modelkiln.export.config import Config
from modelkiln.export.families import llama
from modelkiln.export.rope import RopeRules


def describe(config: Config) -> Decoder:
    decoder = read_decoder(
        config, positions=32_768, kv_heads=4, tied=True, rope=RopeRules(theta=2_000_000)
    )
    interval = config.integer("no_rope_layer_interval", 4)
    rotated = [(layer + 1) % interval for layer in range(decoder.layers)]
    if config.get("no_rope_layers") is not None:  # despite its name, 1 marks a layer with RoPE
        rotated = config.integers("no_rope_layers", decoder.layers)
    window = read_window(config, None)
    return replace(
        llama.with_biases(decoder, config),
        ropes=tuple(rope if on else None for rope, on in zip(decoder.ropes, rotated, strict=True)),
        windows=read_windows(
            config,
            window if config.flag("use_sliding_window") else None,
            lambda layer: not rotated[layer],
        ),
    )
