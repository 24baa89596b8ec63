"""Example inputs and dynamic axes for a transformers model, from what its `forward` takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from modelkiln.contract import UnsupportedError

BATCH, SEQUENCE = "batch_size", "sequence_length"

# Of unequal lengths, so that the check covers padding.
_TEXTS = ("The kiln is fired slowly, so that the clay does not crack.", "It cools for a day.")
_IMAGE_SIDE, _SAMPLES = 224, 16000

Examples = dict[str, tuple[torch.Tensor, dict[int, str]]]  # each input with its dynamic axes


@dataclass(frozen=True)
class Context:
    config: Any
    parameters: frozenset[str]  # of forward
    tokenizer: Any  # or None
    preprocessor: Mapping[str, Any]


def examples_for(
    model: Any, tokenizer: Any, preprocessor: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, dict[int, str]]]:
    """Keyword arguments for `forward`, and their dynamic axes."""
    parameters = frozenset(inspect.signature(model.forward).parameters)
    context = Context(model.config, parameters, tokenizer, preprocessor)
    kinds = [name for name in _MODALITIES if name in parameters]
    # Two towers run side by side, as in CLIP. A generating model wants placeholders in its text.
    if not kinds or (len(kinds) > 1 and model.can_generate()):
        raise UnsupportedError(
            f"modelkiln cannot make up inputs for {type(model).__name__}, which takes "
            f"{' with '.join(kinds) or model.main_input_name}. Load it in Python, and pass it to "
            "modelkiln.export.export() with example_inputs."
        )
    examples: Examples = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for kind in kinds:
            batch = BATCH if kind == kinds[0] else f"{kind}_{BATCH}"
            examples |= _MODALITIES[kind](context, batch)
        if "decoder_input_ids" in parameters:
            ids = torch.randint(model.config.get_text_config(decoder=True).vocab_size, (2, 7))
            examples["decoder_input_ids"] = ids, {0: BATCH, 1: f"decoder_{SEQUENCE}"}
    arguments: dict[str, Any] = {name: tensor for name, (tensor, _) in examples.items()}
    if "use_cache" in parameters:
        arguments["use_cache"] = False
    return arguments, {name: axes for name, (_, axes) in examples.items()}


def _text(context: Context, batch: str) -> Examples:
    config, tokenizer = context.config.get_text_config(), context.tokenizer
    if tokenizer is None:
        rows = [torch.randint(3, config.vocab_size, (length,)) for length in (12, 7)]
        has_types = getattr(config, "type_vocab_size", 0) > 1
    else:
        rows = [torch.tensor(tokenizer.encode(text)) for text in _TEXTS]
        has_types = "token_type_ids" in tokenizer.model_input_names
    padding = max(getattr(config, "pad_token_id", None) or 0, 0)
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad(rows, batch_first=True, padding_value=padding)
    mask = pad([torch.ones_like(row) for row in rows], batch_first=True)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if has_types:
        inputs["token_type_ids"] = torch.zeros_like(ids)
    axes = {0: batch, 1: SEQUENCE}
    return {name: (tensor, axes) for name, tensor in inputs.items() if name in context.parameters}


def _image(context: Context, batch: str) -> Examples:
    config = getattr(context.config, "vision_config", context.config)
    settings = context.preprocessor
    cropped = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = cropped or settings.get("size") or getattr(config, "image_size", None) or _IMAGE_SIDE
    if isinstance(size, dict):
        side = size.get("shortest_edge", _IMAGE_SIDE)
        size = size.get("height", side), size.get("width", side)
    sides = (size, size) if isinstance(size, int) else size
    return {
        "pixel_values": (torch.randn(2, getattr(config, "num_channels", 3), *sides), {0: batch})
    }


def _waveform(context: Context, batch: str) -> Examples:
    config = context.config
    if hasattr(config, "num_mel_bins") and hasattr(config, "time_stride"):  # AST, despite the name
        frames = torch.randn(2, config.max_length, config.num_mel_bins)
        return {"input_values": (frames, {0: batch})}
    return {"input_values": (torch.randn(2, _SAMPLES), {0: batch, 1: "sample_count"})}


def _spectrogram(context: Context, batch: str) -> Examples:
    """Whisper's: a fixed window of frames, which its convolutions halve."""
    bins = getattr(context.config, "num_mel_bins", 80)
    frames = 2 * getattr(context.config, "max_source_positions", 1500)
    return {"input_features": (torch.randn(2, bins, frames), {0: batch})}


_MODALITIES: dict[str, Callable[[Context, str], Examples]] = {
    "input_ids": _text,
    "pixel_values": _image,
    "input_values": _waveform,
    "input_features": _spectrogram,
}
