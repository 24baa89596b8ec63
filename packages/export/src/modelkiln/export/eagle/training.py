"""`train_draft`: its arguments, checked before torch is imported."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from modelkiln.contract import InputError, UnsupportedError
from modelkiln.contract.cpu import thread_count
from modelkiln.export.architecture import Decoder
from modelkiln.export.checkpoint import locate
from modelkiln.export.eagle.folder import check_destination, claimed
from modelkiln.export.eagle.layers import checked_layers, usual_layers
from modelkiln.export.eagle.settings import Budget, Lesson
from modelkiln.export.eagle.texts import read_entries, read_prompts
from modelkiln.export.families import describe

_TOKENS, _VOCAB_SIZE = 300_000, 8192


def train_draft(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    text: str | os.PathLike[str] | None = None,
    prompts: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    vocab_size: int | None = None,
    eagle_layers: Sequence[int] | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Path:
    """Distil an EAGLE-3 draft for `model`, a Hub id or checkpoint folder, into the folder `output`.

    The model writes `tokens` of chats, in answer to its own questions or to the lines of the file
    `prompts`; or the file `text` is used. Fitting takes `steps` or `minutes`, and by default six
    passes. The same call goes on from where an earlier one stopped.
    """
    for name, value in (("tokens", tokens), ("steps", steps), ("vocab-size", vocab_size)):
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"--{name} must be a whole number from 1, not {value!r}.")
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise InputError(f"--minutes must be a number above 0, not {minutes!r}.")
    if type(seed) is not int or not 0 <= seed < 1 << 32:
        raise InputError(f"--seed must be a whole number from 0 to {(1 << 32) - 1}, not {seed!r}.")
    if text is not None and (prompts is not None or tokens is not None):
        raise InputError("--text is all of the text, so leave out --prompts and --tokens.")
    threads, folder = thread_count(threads), Path(output)
    entries = None if text is None else read_entries(Path(text))
    asked = None if prompts is None else read_prompts(Path(prompts))
    check_destination(folder)
    from modelkiln.export.tracing import extra

    extra.require(("torch", "transformers"), "train-draft")

    checkpoint = locate(model, revision, check=_decoder)
    decoder = _decoder(checkpoint.folder)
    wanted = usual_layers(decoder.layers) if eagle_layers is None else eagle_layers
    layers = checked_layers(wanted, decoder.layers)
    if (vocab_size or 0) > decoder.vocab_size:
        raise InputError(
            f"--vocab-size is {vocab_size:,}, but the model has {decoder.vocab_size:,} tokens."
        )
    vocab_size = vocab_size or min(_VOCAB_SIZE, decoder.vocab_size)
    lesson = Lesson(entries, asked, tokens or _TOKENS, layers, seed)

    import torch

    from modelkiln.export.eagle.run import run

    before = torch.get_num_threads()
    with claimed(folder, {"model": checkpoint.identity, **asdict(lesson)}):
        torch.set_num_threads(threads)
        try:
            run(checkpoint.folder, decoder, folder, lesson, Budget(steps, minutes), vocab_size)
        finally:
            torch.set_num_threads(before)
    return folder


def _decoder(folder: Path) -> Decoder:
    decoder = describe(folder)
    if not isinstance(decoder, Decoder):
        raise UnsupportedError(f"train-draft is for text models, and this is {decoder.model_type}.")
    return decoder
