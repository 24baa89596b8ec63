"""How far a language model's predictions move: KL divergence, top-1 agreement and perplexity."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.contract import InputError, progress
from modelkiln.contract.configs import context_of, setting
from modelkiln.contract.onnx_feeds import read_inputs
from modelkiln.contract.textfiles import read_text
from modelkiln.quantize.layers import counted, decibels, squares
from modelkiln.quantize.quality.findings import Scores
from modelkiln.quantize.running.decoder import (
    LOGITS,
    Decoder,
    fixed_size,
    read_config,
    special_tokens,
    token_input,
    tokenize,
    vocabulary_of,
)
from modelkiln.quantize.running.samples import is_arrays
from modelkiln.quantize.running.sessions import Array

WINDOWS, WINDOW = 8, 512

_SHORTEST = 4
_CHARACTERS = 64 * WINDOWS * WINDOW  # more than any tokenizer needs
_SAMPLED, _SAMPLED_WITHOUT_CACHE = 256, 32  # tokens in a window
_SEED = 20_000  # calibration samples with another
_ROWS = 32  # of logits at a time in float64


@dataclass(frozen=True)
class Windows:
    ids: Array  # [windows, tokens]
    origin: str

    def __str__(self) -> str:
        count, length = self.ids.shape
        return f"the second half of {counted(count, 'window')} of {length} tokens {self.origin}"


def read_windows(path: Path, graph: ir.Graph, folder: Path) -> Windows:
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, but a language model is measured on text. "
            "Name a text file, or an .npz file of input_ids."
        )
    if is_arrays(path):
        ids = _given_ids(path, setting(read_config(folder), "vocab_size"))
    else:
        ids = tokenize(folder, read_text(path)[:_CHARACTERS])
    fixed = fixed_size(token_input(graph), 1)
    if ids.shape[-1] < (fixed or _SHORTEST):
        raise InputError(
            f"{path} holds {counted(ids.shape[-1], 'token')}, but at least {fixed or _SHORTEST} "
            f"are needed, and {WINDOWS * WINDOW:,} are best."
        )
    if ids.ndim == 2:
        if fixed not in (None, ids.shape[1]):
            raise InputError(
                f"{path} has windows of {ids.shape[1]:,} tokens, but the model takes exactly "
                f"{fixed:,}. Cut them to that length, or give the ids as [tokens]."
            )
        return Windows(ids, f"in {path}")
    length = fixed or min(WINDOW, _context(folder), len(ids))
    count = min(WINDOWS, len(ids) // length)
    return Windows(ids[: count * length].reshape(count, length), f"from the start of {path}")


def check_can_sample(graph: ir.Graph) -> None:
    if length := fixed_size(token_input(graph), 1):
        raise InputError(
            f"The model takes exactly {length} tokens, so it cannot write the text to be measured "
            "on. Give --eval a text file."
        )


def sampled_windows(model: Decoder, folder: Path) -> Windows:
    config, graph = read_config(folder), model.session.model.graph
    first = next(iter(special_tokens(config, vocabulary_of(graph, config), "bos", "eos")), 0)
    length = min(_SAMPLED if model.has_cache else _SAMPLED_WITHOUT_CACHE, _context(folder))
    batch = fixed_size(token_input(graph), 0) or WINDOWS
    seeds = range(_SEED, _SEED + WINDOWS, batch)
    ids = np.concatenate([model.sample(np.full((batch, 1), first), length, seed) for seed in seeds])
    return Windows(ids, "that the source model wrote")


def compare_predictions(source: Decoder, result: Decoder, windows: Windows) -> Scores:
    divergences, agreements, losses, sums = [], [], [], np.zeros(2)
    kept = windows.ids.shape[1] // 2
    with progress.stage("Comparing with the source", len(windows.ids)) as advance:
        for window in windows.ids:
            ids = source.fitted(window)
            exact, rounded = (model.logits(ids, kept)[0] for model in (source, result))
            following = window[len(window) - kept + 1 :]  # the last position has no next token
            for start in range(0, kept, _ROWS):
                rows = slice(start, start + _ROWS)
                sums += squares(exact[rows], rounded[rows])
                p, q = _log_softmax(exact[rows]), _log_softmax(rounded[rows])
                with np.errstate(invalid="ignore"):
                    divergences.append(np.where(np.isneginf(p), 0, np.exp(p) * (p - q)).sum(-1))
                agreements.append(p.argmax(-1) == q.argmax(-1))
                places = np.arange(len(following[rows])), following[rows]
                losses.append(-np.stack([p[places], q[places]]))
            advance(1)
    with np.errstate(over="ignore"):
        before, after = np.exp(np.concatenate(losses, axis=1).mean(1)).tolist()
    kl = float(np.maximum(np.concatenate(divergences).mean(), 0))
    top1 = float(np.concatenate(agreements).mean())
    return Scores(str(windows), {LOGITS: decibels(*sums.tolist())}, top1, kl, after, before)


def _log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _given_ids(path: Path, vocabulary: int | None) -> Array:
    arrays = read_inputs(path)
    ids = arrays.pop("input_ids", None)
    if ids is None or ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise InputError(f"{path} should hold input_ids: integers, [tokens] or [windows, tokens].")
    if others := [n for n, array in arrays.items() if n != "attention_mask" or not array.all()]:
        raise InputError(
            f"{path} holds {others[0]}, but a language model is measured on input_ids alone, "
            "with no padding. Leave it out."
        )
    if ids.min() < 0 or (vocabulary and ids.max() >= vocabulary):
        raise InputError(
            f"{path} holds ids from {ids.min()} to {ids.max()}, which are not all in the model's "
            "vocabulary. Make them with its own tokenizer."
        )
    return ids.astype(np.int64)


def _context(folder: Path) -> int:
    return context_of(read_config(folder)) or WINDOW
