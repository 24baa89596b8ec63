"""Granite: Llama with a multiplier on the embedding, the scores, the updates and the logits."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder
from modelkiln.export.config import Config
from modelkiln.export.families import llama


def describe(config: Config) -> Decoder:
    decoder = llama.describe(config)
    return replace(
        decoder,
        embedding_scale=config.number("embedding_multiplier", 1),
        score_scales=(config.number("attention_multiplier", 1),) * decoder.layers,
        update_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
