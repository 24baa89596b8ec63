"""The batches to calibrate on: from the user's file, or text that the model samples itself."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from modelkiln.contract import InputError, progress
from modelkiln.contract.bundle import EMBEDDING
from modelkiln.contract.configs import context_of
from modelkiln.contract.manifest import hash_chunks, hash_file
from modelkiln.contract.onnx_feeds import read_inputs
from modelkiln.contract.onnx_files import save_model
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.textfiles import read_text
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.folding import fold_scales
from modelkiln.quantize.gptq.stages import State
from modelkiln.quantize.gptq.store import opened
from modelkiln.quantize.job import Job
from modelkiln.quantize.layers import counted
from modelkiln.quantize.rewrite import rewrite
from modelkiln.quantize.running.decoder import (
    Decoder,
    fixed_size,
    is_decoder,
    read_config,
    special_tokens,
    token_input,
    tokenize,
    vocabulary_of,
)
from modelkiln.quantize.running.samples import is_arrays, read_runs
from modelkiln.quantize.running.sessions import Array
from modelkiln.quantize.sites import survey
from modelkiln.quantize.source import Part, Source, open_part
from modelkiln.quantize.widening import widen_bfloat16

SAMPLED_TEXTS, SAMPLED_LENGTH = 64, 256
_CACHE_BYTES = 1 << 30  # of the texts that are sampled at once
_WINDOW, _MOST_WINDOWS = 512, 64  # of a text file
_LEAST_TOKENS, _MOST_TOKENS = 64, _MOST_WINDOWS * _WINDOW
_MOST_RUNS = 256  # of any other model
_BATCH_TOKENS = 1024
_PROBE_TOKENS = 192

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Data:
    feeds: list[State]
    probe: State  # a small batch from the last feed
    language: bool

    @property
    def digest(self) -> str:
        arrays = (pair for feed in self.feeds for pair in sorted(feed.items()))
        return hash_chunks(f"{key}{a.shape}".encode() + a.tobytes() for key, a in arrays)


def calibration_data(job: Job) -> Data | None:
    """None for one of several parts that the calibration file, if any, is not for."""
    path, graph, folder = job.settings.calibration, job.editor.model.graph, job.source.folder
    alone = len(job.source.chosen) == 1
    if is_decoder(graph, folder):
        texts = Texts(job.source, job.part, job.settings.threads, job.settings.library)
        return texts.data(path if path is None or alone or _has_tokens(path) else None)
    if path is None and alone:
        flag = "--method gptq" if job.settings.method == "gptq" else "--target-size"
        raise InputError(
            f"{job.part.graph.name} is no language model, so it cannot sample its own data for "
            f"{flag}. Give --calibration an .npz file of its inputs, a folder of images or a text."
        )
    if path is None or (not alone and not _has_inputs(path, {v.name for v in graph.inputs})):
        return None
    runs = read_runs(path, graph, folder)
    feeds = [runs.load(item) for item in _spread(runs.items, _MOST_RUNS)]
    share = "" if len(feeds) == len(runs) else f"{len(feeds) / len(runs):.0%}, evenly spaced, of "
    progress.note(f"Calibrating on {share}{runs.description}.")
    feeds.sort(key=lambda feed: sum(array.size for array in feed.values()))
    return Data(feeds, feeds[-1], language=False)


def _has_tokens(path: Path) -> bool:
    return "input_ids" in read_inputs(path) if is_arrays(path) else path.is_file()


def _has_inputs(path: Path, names: set[str | None]) -> bool:
    return bool(names & {*read_inputs(path)}) if is_arrays(path) else path.is_dir()


def _spread(items: Sequence[_Item], most: int) -> list[_Item]:
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


class Texts:
    """Half of the texts start with the model's start token: some models need it, and some not."""

    def __init__(
        self, source: Source, part: Part, threads: int, library: OperatorLibrary | None = None
    ) -> None:
        self._folder, self._part = source.folder, part
        self._threads, self._library = threads, library
        self._table = source.parts.get(EMBEDDING)
        config = read_config(source.folder)
        self._vocabulary = vocabulary_of(part.model.graph, config) or 1
        self._start = special_tokens(config, self._vocabulary, "bos")
        self._context = min(context_of(config) or _MOST_TOKENS, _MOST_TOKENS)
        self._longest = min(self._context, _WINDOW)
        tokens = token_input(part.model.graph)
        self._one_by_one = fixed_size(tokens, 0) == 1  # the graph has no batch axis to speak of
        self._length = fixed_size(tokens, 1)

    def data(self, path: Path | None) -> Data:
        if path is None and self._length:
            raise InputError(
                f"{self._part.graph.name} takes exactly {counted(self._length, 'token')}, so it "
                "cannot sample its own text. Give --calibration a file of text."
            )
        if path is None:
            ids = self.sampled()
        elif path.is_dir():
            raise InputError(f"{path} is a folder. Give --calibration a file of text.")
        else:
            ids = self._from_arrays(path) if is_arrays(path) else self._from_text(path)
        if path is not None and not 0 <= ids.min() <= ids.max() < self._vocabulary:
            raise InputError(
                f"{path} gives token ids from {ids.min()} to {ids.max()}, but the model has "
                f"{self._vocabulary:,} tokens. Use this model's own tokenizer."
            )
        feed, step = self._decoder(self._part.graph).feed, _BATCH_TOKENS // ids.shape[1] or 1
        step = 1 if self._one_by_one else step
        feeds = [feed(ids[top : top + step]) for top in range(0, len(ids), step)]
        return Data(feeds, feed(ids[-1:, : self._length or _PROBE_TOKENS]), language=True)

    def _decoder(self, graph: Path) -> Decoder:
        table = self._table.graph if self._table else None
        return Decoder(graph, self._threads, table, library=self._library, folder=self._folder)

    def _from_text(self, path: Path) -> Array:
        tokens = tokenize(self._folder, read_text(path))
        self._check_count(path, len(tokens))
        count = len(tokens) // self._length if self._length else -(-len(tokens) // self._longest)
        length = self._length or len(tokens) // count
        most = min(_MOST_WINDOWS, _MOST_TOKENS // length or 1)
        ids = np.array(_spread([*tokens[: count * length].reshape(count, -1)], most))
        if self._start:
            ids[1::2] = np.insert(ids[1::2, :-1], 0, self._start, axis=1)
        progress.note(f"Calibrating on {ids.size:,} of the {len(tokens):,} tokens in {path}.")
        return ids

    def _from_arrays(self, path: Path) -> Array:
        arrays = read_inputs(path)
        ids, mask = arrays.pop("input_ids", np.zeros(0)), arrays.pop("attention_mask", np.ones(1))
        if arrays or ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size or not mask.all():
            raise InputError(
                f"For a language model, {path} must hold only input_ids: integers [texts, tokens] "
                "with no padding. Or give --calibration a file of text."
            )
        self._check_count(path, ids.size)
        if (length := ids.shape[1]) != (self._length or min(length, self._context)):
            allowed = f"exactly {self._length:,}" if self._length else f"at most {self._context:,}"
            raise InputError(
                f"{path} has texts of {counted(length, 'token')}. Cut them into rows of {allowed}."
            )
        used = np.array(_spread([*ids], _MOST_TOKENS // length or 1))
        progress.note(f"Calibrating on {used.size:,} of the {ids.size:,} tokens in {path}.")
        return used

    def _check_count(self, path: Path, count: int) -> None:
        if count < max(_LEAST_TOKENS, self._length or 0):
            other = ", or leave --calibration out to have the model sample its own"
            raise InputError(
                f"{path} has only {counted(count, 'token')}. "
                f"Give some pages of text{'' if self._length else other}."
            )

    def sampled(self) -> Array:
        """Token ids [texts, tokens]. Each text goes on from a random token."""
        count, length = SAMPLED_TEXTS // 2, min(SAMPLED_LENGTH, self._longest)
        files = [*self._part.files, *(self._table.files if self._table else ())]
        step, decoder = self._sampled_at_once(count, length), None
        ids = np.empty((count, 2, length), np.int64)
        with opened("text", [*map(hash_file, files)], count, length, self._start) as store:
            for seed in range(2 * count // step):
                top, half = seed // 2 * step, seed % 2
                if (batch := store.load(f"ids-{seed}")) is None:
                    decoder = decoder or self._decoder(self._small_copy(store.scratch()))
                    first = np.random.default_rng(seed).integers(self._vocabulary, size=step)
                    prompts = np.array([[*self._start[:half], token] for token in first])
                    batch = {"ids": decoder.sample(prompts, length, seed)}
                    store.save(f"ids-{seed}", batch)
                ids[top : top + step, half] = batch["ids"]
        progress.note(f"Calibrating on {ids.size:,} tokens that the model sampled.")
        return ids.reshape(-1, length)

    def _sampled_at_once(self, count: int, length: int) -> int:
        """A divisor of `count`."""
        feed = self._decoder(self._part.graph).feed(np.zeros((1, 1), np.int64))
        empty = [array for array in feed.values() if not array.size]
        cache = length * sum(a.itemsize * math.prod(filter(None, a.shape)) for a in empty)
        most = 1 if self._one_by_one else max(1, _CACHE_BYTES // (cache or 1))
        return max(size for size in range(1, min(most, count) + 1) if count % size == 0)

    def _small_copy(self, folder: Path) -> Path:
        """Sampling needs every layer at once. At 4 bits that is an eighth of the memory."""
        model = open_part(self._part.graph).model
        editor, found = Editor(model), survey(model.graph, 4, 8)
        with ThreadPoolExecutor(self._threads) as pool, progress.shown(False):
            fold_scales(editor, found.sites, pool)
            rewrite(editor, found, 4, pool)
            widen_bfloat16(editor)
            save_model(model, path := folder / self._part.graph.name)
        return path
