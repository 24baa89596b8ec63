"""Mistral: Llama without biases, and with a sliding window."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_decoder, read_window, read_windows
from modelkiln.export.config import Config


def describe(config: Config) -> Decoder:
    return replace(
        read_decoder(config, positions=131_072, kv_heads=8),
        windows=read_windows(config, read_window(config, 4096)),
    )
