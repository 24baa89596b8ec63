"""`train_draft`: its settings and its folder, checked before torch is imported."""

import fcntl
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract import InputError, OutputError, UnsupportedError
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.manifest import hash_json
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.export.architecture import Decoder
from modelkiln.export.checkpoint import locate
from modelkiln.export.eagle.layers import checked_layers, usual_layers
from modelkiln.export.eagle.texts import Entry, read_entries, read_prompts
from modelkiln.export.families import describe

WEIGHTS, WORK = "model.safetensors", "training"
_RECORD = "settings.json"
_TOKENS, _VOCAB_SIZE, _EPOCHS = 300_000, 8192, 6


@dataclass(frozen=True)
class Lesson:
    """What a resumed run must have in common with the first."""

    entries: list[Entry] | None  # None: the base writes `tokens` of text, in answer to any prompts
    prompts: list[str] | None
    tokens: int
    layers: list[int]
    seed: int


@dataclass(frozen=True)
class Budget:
    """For fitting, over all of a run's sittings. Whichever runs out first ends it."""

    steps: int | None
    minutes: float | None

    def steps_for(self, epoch: int) -> float:
        return self.steps or (math.inf if self.minutes else _EPOCHS * epoch)

    def share(self, step: int, steps: float, seconds: float) -> float:
        return max(step / steps, seconds / (60 * (self.minutes or math.inf)))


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
    _check_destination(folder)
    from modelkiln.export.tracing import extra

    extra.require(("torch", "transformers"), "train-draft")

    checkpoint = locate(model, revision, check=_decoder)
    decoder = _decoder(checkpoint.folder)
    layers = checked_layers(eagle_layers or usual_layers(decoder.layers), decoder.layers)
    if (vocab_size or 0) > decoder.vocab_size:
        raise InputError(
            f"--vocab-size is {vocab_size:,}, but the model has {decoder.vocab_size:,} tokens."
        )
    vocab_size = vocab_size or min(_VOCAB_SIZE, decoder.vocab_size)
    lesson = Lesson(entries, asked, tokens or _TOKENS, layers, seed)

    import torch

    from modelkiln.export.eagle.run import run

    before = torch.get_num_threads()
    with _claimed(folder, {"model": checkpoint.identity, **asdict(lesson)}):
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


def _check_destination(folder: Path) -> None:
    fresh = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not fresh and not (folder / WORK / _RECORD).is_file():
        raise OutputError(
            f"{folder} exists, and holds no training to resume. Choose a new or empty folder."
        )


@contextmanager
def _claimed(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    record = folder / WORK / _RECORD
    digests = {name: hash_json(value) for name, value in settings.items()}
    if not record.exists():
        with staged_file(record) as path:
            write_json(path, digests)
    with record.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"Another train-draft is writing {folder}. Wait for it.") from None
        earlier = read_json(record)
        changed = [name for name in digests if earlier.get(name) != digests[name]]
        # A run that was refused before it had made anything does not hold the folder.
        if changed and any(
            path.stat().st_size for path in record.parent.iterdir() if path != record
        ):
            names = ", ".join(changed).replace("entries", "text")
            raise OutputError(
                f"{folder} holds a training run that differs in: {names}. Repeat its settings to "
                "resume it, or choose another folder."
            )
        if changed:
            write_json(record, digests)
        try:
            yield
        except OSError as error:
            raise OutputError(f"Cannot write {folder}: {error.strerror or error}.") from error
