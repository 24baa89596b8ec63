"""Runs of a model that is no language model, from a folder of images, an .npz or a text file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract import InputError
from modelkiln.contract.configs import setting
from modelkiln.contract.onnx_feeds import read_inputs, takes
from modelkiln.contract.onnx_samples import Sampler, Trial
from modelkiln.contract.textfiles import read_text
from modelkiln.quantize.layers import counted
from modelkiln.quantize.running.decoder import (
    fixed_size,
    load_tokenizer,
    read_config,
    special_tokens,
)
from modelkiln.quantize.running.pictures import (
    Preprocessor,
    channel_axis,
    image_files,
    made_up_image,
)
from modelkiln.quantize.running.sessions import Array, Feed

Inputs = dict[str, ir.Value]

_FILLED = {"attention_mask": 1, "token_type_ids": 0}  # where only input_ids is given
_RUN_VALUES = 1 << 9  # small samples share a run, up to this many input values
_LONGEST = 512  # tokens
_MADE_UP_IMAGES = 8
_PROSE = Path(__file__).with_name("sentences.txt")


@dataclass(frozen=True)
class Runs:
    """The feed of each run is made when it is needed, so a folder of any size fits in memory."""

    description: str
    items: Sequence[Any]
    load: Callable[[Any], Feed]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Feed]:
        return map(self.load, self.items)


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def read_runs(path: Path, graph: ir.Graph, folder: Path) -> Runs:
    """`folder` holds the model's tokenizer and preprocessor config."""
    inputs = _inputs(graph)
    if path.is_dir():
        files = image_files(path)
        return _images(files, f"{counted(len(files), 'image')} in {path}", inputs, folder)
    if is_arrays(path):
        return _arrays(path, inputs)
    if not _takes_text(inputs):
        raise InputError(
            f"{path} would be read as text, but the model takes {_listed(inputs)}. "
            "Give an .npz file, or a folder of images."
        )
    return _lines(path, str(path), inputs, folder)


def made_up_runs(graph: ir.Graph, folder: Path) -> Runs:
    inputs = _inputs(graph)
    if _takes_text(inputs) and (folder / "tokenizer.json").is_file():
        return _lines(_PROSE, "built-in text", inputs, folder)
    if _takes_images(inputs):
        pictures = [made_up_image(seed) for seed in range(_MADE_UP_IMAGES)]
        return _images(pictures, f"{len(pictures)} made-up images", inputs, folder)
    sampler = Sampler(graph, {}, {})
    return Runs("random inputs", [Trial(8, 16, 0, 224, (1, 4, 4), spread=0)], sampler.feed)


def _inputs(graph: ir.Graph) -> Inputs:
    return {value.name or "": value for value in graph.inputs if not value.is_initializer()}


def _takes_text(inputs: Inputs) -> bool:
    return inputs.keys() - _FILLED.keys() == {"input_ids"}


def _takes_images(inputs: Inputs) -> bool:
    return len(inputs) == 1 and all(map(channel_axis, inputs.values()))


def _images(
    sources: Sequence[Path | Array], description: str, inputs: Inputs, folder: Path
) -> Runs:
    if not _takes_images(inputs):
        raise InputError(
            f"There are {description}, but the model takes {_listed(inputs)}, which is not one "
            "batch of RGB images. Give its inputs as an .npz file."
        )
    ((name, value),) = inputs.items()
    prepare, batch = Preprocessor.of(folder, value), fixed_size(value, 0) or 1

    def load(source: Path | Array) -> Feed:
        pixels = prepare(source).repeat(batch, axis=0)
        if not takes(
            value, pixels.astype(np.uint8) if value.dtype == ir.DataType.UINT8 else pixels
        ):
            raise InputError(
                f"An image {prepare.origin} is {list(pixels.shape)}, but the model takes "
                f"{_listed(inputs)}. Mend that file, or give the inputs as an .npz file."
            )
        return _completed({name: pixels}, inputs)

    return Runs(f"{description}, {prepare.origin}", sources, load)


def _lines(path: Path, name: str, inputs: Inputs, folder: Path) -> Runs:
    """Each line is a text. One that is too long for the model is run in pieces."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    tokenizer, ids, config = load_tokenizer(folder), inputs["input_ids"], read_config(folder)
    # RoBERTa's first two positions are not for text.
    positions = setting(config, "max_position_embeddings") or _LONGEST + 2
    tokenizer.enable_truncation(fixed_size(ids, 1) or min(positions - 2, _LONGEST))
    if length := fixed_size(ids, 1):
        pad = next(iter(special_tokens(config, setting(config, "vocab_size"), "pad")), 0)
        tokenizer.enable_padding(length=length, pad_id=pad)
    encoded = map(tokenizer.encode, lines)
    pieces = [piece for line in encoded for piece in (line, *line.overflowing) if piece.ids]
    if not pieces:
        raise InputError(f"{path} holds no text. Write one text on each line.")

    def load(piece: Any) -> Feed:
        rows = {"input_ids": piece.ids, "attention_mask": piece.attention_mask}
        batch = fixed_size(ids, 0) or 1
        return _completed({key: np.array([row] * batch) for key, row in rows.items()}, inputs)

    return Runs(f"{counted(len(lines), 'line')} of {name}", pieces, load)


def _arrays(path: Path, inputs: Inputs) -> Runs:
    given = read_inputs(path)
    if list(given) == ["arr_0"] and len(inputs) == 1:  # NumPy's name for an unnamed array
        given = dict(zip(inputs, given.values(), strict=True))
    needed = inputs.keys() - (_FILLED.keys() if "input_ids" in given else ())
    if not needed <= given.keys() <= inputs.keys() or not given:
        raise InputError(
            f"{path} holds {', '.join(given) or 'no array'}, but the model takes "
            f"{_listed(inputs)}. Name one array after each input."
        )
    for name, array in given.items():
        if not array.size or (array.dtype.kind == "f" and not np.isfinite(array).all()):
            raise InputError(f"{name!r} in {path} is empty, or holds NaN or infinity.")
    cuts, count = _cuts(given, inputs)
    feeds = [{name: given[name][place] for name, place in cut.items()} for cut in cuts]
    for name, array in (*feeds[0].items(), *feeds[-1].items()):
        if not takes(inputs[name], np.asarray(array)):
            raise InputError(
                f"{path} holds {name!r} as {given[name].dtype} {list(given[name].shape)}, but the "
                f"model takes {_listed(inputs)}. Stack the same number of samples of each input "
                "along the first axis."
            )
    description = f"{counted(count, 'sample')} in {path}"
    return Runs(description, feeds, lambda feed: _completed(feed, inputs))


def _cuts(given: Feed, inputs: Inputs) -> tuple[list[dict[str, Any]], int]:
    """Each run's index into each array, and the number of samples."""
    steps: dict[str, int | None] = {}  # rows in a sample. None: the first axis is an extra one
    for name, array in given.items():
        declared = inputs[name].shape
        if declared is not None and array.ndim == len(declared) + 1:
            steps[name] = None
        elif array.ndim > 1 or fixed_size(inputs[name], 0):
            steps[name] = fixed_size(inputs[name], 0) or 0  # 0: any number
    counts = {len(given[n]) / (step or 1) for n, step in steps.items() if given[n].ndim}
    if len(counts) != 1 or not (count := counts.pop()).is_integer():
        return [dict.fromkeys(given, ...)], 1
    together = 1
    if set(steps.values()) == {0}:
        together = max(1, _RUN_VALUES // max(given[name][0].size for name in steps))

    def place(name: str, index: int) -> Any:
        if name not in steps or not given[name].ndim:
            return ...
        step = steps[name]
        return (
            index if step is None else slice(index * (step or 1), (index + together) * (step or 1))
        )

    starts = range(0, int(count), together)
    return [{name: place(name, index) for name in given} for index in starts], int(count)


def _completed(feed: Feed, inputs: Inputs) -> Feed:
    return {
        name: np.asarray(
            feed[name] if name in feed else np.full_like(feed["input_ids"], _FILLED[name]),
            None if value.dtype is None else value.dtype.numpy(),
        )
        for name, value in inputs.items()
    }


def _listed(inputs: Inputs) -> str:
    return ", ".join(f"{n} {str(v.dtype).lower()} {v.shape or '[]'}" for n, v in inputs.items())
