"""Inputs for a graph that has no KV cache: the user's arrays, or ones made to fit it."""

from collections.abc import Mapping
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.cli.verify.material import PARAGRAPH, Request, drawing
from modelkiln.cli.verify.recording import Array, Feeds, Sample
from modelkiln.contract import InputError
from modelkiln.contract.images import load_image, normalise, resize
from modelkiln.contract.onnx_feeds import read_inputs
from modelkiln.contract.textfiles import read_json
from modelkiln.engine.text.tokenizer import Tokenizer
from modelkiln.engine.vision.settings import BICUBIC

_IDS, _PIXELS = "input_ids", "pixel_values"
_TOKENS, _SIDE, _OTHER_SIZE = 64, 224, 8  # where nothing says how long an axis is


def plain_sample(
    inputs: Mapping[str, ir.Value], sizes: Mapping[str, int], folder: Path, request: Request
) -> Sample:
    """`sizes` are those of the dynamic axes when the graph was traced."""
    if request.inputs is not None:
        if request.prompt is not None or request.images:
            raise InputError("--inputs gives every input. Leave --prompt and --image out.")
        return Sample(str(request.inputs), _given(inputs, request.inputs))
    made: Feeds = {}
    told = []
    if _IDS in inputs and (tokenizer := Tokenizer.load(folder)):
        made[_IDS] = _tokens(inputs[_IDS], tokenizer, request.prompt)
        told.append("English text" if request.prompt is None else "the prompt")
    elif request.prompt is not None:
        raise InputError(f"--prompt needs an input {_IDS} and a tokenizer.json. Use --inputs.")
    if _PIXELS in inputs and len(shape := _axes(inputs[_PIXELS])) == 4 and shape[1] == 3:
        made[_PIXELS] = _pixels(shape, folder, request)
        told.append(request.pictured)
    elif request.images:
        raise InputError(f"--image needs an RGB input {_PIXELS}. Use --inputs.")

    known = dict(sizes)
    for name, array in made.items():
        known |= {str(axis): n for axis, n in zip(_axes(inputs[name]), array.shape, strict=True)}
    random, drawn = np.random.default_rng(0), []
    for name in (name for name in inputs if name not in made):
        value = inputs[name]
        size = [
            axis if isinstance(axis, int) else known.get(str(axis), _OTHER_SIZE if at else 1)
            for at, axis in enumerate(_axes(value))
        ]
        assert value.dtype is not None
        if name.endswith(("mask", "token_type_ids")):
            array = np.array(name.endswith("mask"))
        elif name == "position_ids":
            array = np.arange(size[-1])
        else:
            drawn.append(name)
            floats = value.dtype.is_floating_point()  # any table has the rows 0 and 1
            array = random.normal(size=size) if floats else random.integers(0, 2, size)
        made[name] = np.broadcast_to(array, size).astype(value.dtype.numpy())
    told += [f"random {', '.join(drawn)} (--inputs gives real ones)"] if drawn else []
    return Sample(" and ".join(told), made)


def _given(inputs: Mapping[str, ir.Value], path: Path) -> Feeds:
    arrays = read_inputs(path)
    if arrays.keys() != inputs.keys():
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}, but the graph takes "
            f"{', '.join(inputs)}."
        )
    for name, value in inputs.items():
        wanted = np.dtype(value.dtype.numpy()) if value.dtype else arrays[name].dtype
        if not np.can_cast(arrays[name].dtype, wanted, "same_kind"):
            raise InputError(f"{name} in {path} is {arrays[name].dtype}, but should be {wanted}.")
        arrays[name] = arrays[name].astype(wanted)
    return arrays


def _axes(value: ir.Value) -> list[int | ir.SymbolicDim]:
    if value.shape is None or value.dtype in (None, ir.DataType.STRING):
        raise InputError(f"verify cannot make up the input {value.name}. Give it with --inputs.")
    return list(value.shape)


def _fixed(axis: int | ir.SymbolicDim, otherwise: int) -> int:
    return axis if isinstance(axis, int) else otherwise


def _tokens(value: ir.Value, tokenizer: Tokenizer, prompt: str | None) -> Array:
    *batch, length = _axes(value)
    ids = tokenizer.encode(PARAGRAPH if prompt is None else prompt)
    count = _fixed(length, min(len(ids), _TOKENS) if prompt is None else len(ids))
    if not ids or (prompt is not None and len(ids) != count):
        raise InputError(
            f"The prompt has {len(ids)} tokens, but {_IDS} has the shape {value.shape}."
        )
    return np.tile(list(islice(cycle(ids), count)), [*(_fixed(axis, 1) for axis in batch), 1])


def _pixels(shape: list[int | ir.SymbolicDim], folder: Path, request: Request) -> Array:
    """Stretched to fit, and not cropped as the model's processor may: both sides get the same."""
    path = folder / "preprocessor_config.json"
    settings = read_json(path) if path.exists() else {}
    try:
        given = (np.array(settings.get(key) or 0.5, float) for key in ("image_mean", "image_std"))
        mean, std = (np.broadcast_to(values, 3) for values in given)
    except (TypeError, ValueError):
        raise InputError(f"image_mean and image_std in {path} should be 3 numbers each.") from None
    images = [load_image(image) for image in request.images or [drawing()]]
    count, (height, width) = _fixed(shape[0], len(images)), (_fixed(n, _SIDE) for n in shape[2:])
    if count < len(images):
        raise InputError(f"There are {len(images)} images, but {_PIXELS} takes {count}.")
    sized = (resize(image, height, width, BICUBIC) for image in islice(cycle(images), count))
    return np.stack([normalise(image, 1 / 255, mean.tolist(), std.tolist()) for image in sized])
