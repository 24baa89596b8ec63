"""Reading each option by itself, as the command, the function and a recipe give it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.contract import InputError
from modelkiln.contract.sizes import parse_size
from modelkiln.quantize.modes import BLOCK_SIZES, METHODS, OVERRIDES, QUANT_TYPES

EVERY_PART = "*"

Names = str | Iterable[str] | None
Overrides = tuple[tuple[str, str], ...]  # each pattern and its mode

# These shape a weight's format, so the mode of an override takes them too.
OF_WEIGHTS = (
    "block_size",
    "is_symmetric",
    "accuracy_level",
    "quant_type",
    "per_channel",
    "reduce_range",
)
_CHOICES: dict[str, Sequence[int]] = {
    "head_bits": (4, 8),
    "block_size": BLOCK_SIZES,
    "accuracy_level": range(5),
    "quant_type": range(len(QUANT_TYPES)),
    "is_symmetric": (True, False),
    "per_channel": (True, False),
    "reduce_range": (True, False),
}


def split_names(names: Names) -> list[str]:
    """Each name once, whether they come apart or joined by commas or spaces."""
    joined = names if isinstance(names, str) else " ".join(names or ())
    return list(dict.fromkeys(joined.replace(",", " ").split()))


def _overrides(given: Mapping[str, str] | Names) -> Overrides:
    if isinstance(given, Mapping):
        given = [f"{pattern}={mode}" for pattern, mode in given.items()]
    pairs = []
    for text in [given] if isinstance(given, str) else given or ():
        pattern, _, mode = (word.strip() for word in text.rpartition("="))
        if not pattern or mode not in OVERRIDES:
            raise InputError(
                f"--override takes PATTERN=MODE, such as 'lm_head=q8w', not {text!r}. "
                f"The modes are {listed(list(OVERRIDES))}."
            )
        pairs.append((pattern, mode))
    return tuple(pairs)


def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options in the types that `Settings` has, each checked by itself."""
    read = {key: value for key, value in options.items() if value is not None}
    if (method := read.get("method", METHODS[0])) not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose one of: {', '.join(METHODS)}.")
    if (kind := str(read.get("quant_type")).lower()) in (*QUANT_TYPES, "0", "1"):
        read["quant_type"] = int(kind) if kind.isdigit() else QUANT_TYPES.index(kind)
    for key, allowed in _CHOICES.items():
        if key in read and (type(read[key]) is not type(allowed[0]) or read[key] not in allowed):
            choices = listed([str(choice) for choice in allowed], "or")
            raise InputError(f"{flag_of(key)} takes {choices}, not {read[key]!r}.")
    read["head_pinned"] = "head_bits" in read
    read["op_block_list"] = tuple(sorted(split_names(read.get("op_block_list"))))
    read["overrides"] = _overrides(read.get("overrides"))
    if "target_size" in read:
        size = read["target_size"]
        whole = int(size) if isinstance(size, float) and size.is_integer() else size
        read["target_size"] = parse_size(str(whole), "--target-size")
    for key in read.keys() & {"inputs", "calibration", "so_library"}:
        read[key] = Path(read[key])
        if key != "inputs" and not read[key].exists():
            raise InputError(f"{flag_of(key)} names {read[key]}, which does not exist.")
    return read | _evaluation(read.get("evaluate"), read.get("max_kl"), read.get("min_sqnr"))


def _evaluation(
    wanted: bool | str | os.PathLike[str] | None, max_kl: float | None, min_sqnr: float | None
) -> dict[str, Any]:
    """`wanted` is the data, or True for none. A limit implies it."""
    if max_kl is not None and not 0 <= max_kl < float("inf"):
        raise InputError(f"--max-kl takes a number from 0 up, such as 0.2, not {max_kl}.")
    if min_sqnr is not None and not abs(min_sqnr) < float("inf"):
        raise InputError(f"--min-sqnr takes decibels, such as 20, not {min_sqnr}.")
    if wanted is None or isinstance(wanted, bool):
        return {"evaluate": bool(wanted) or max_kl is not None or min_sqnr is not None}
    if not Path(wanted).exists():
        raise InputError(
            f"--eval names {wanted}, which does not exist. "
            "Name a text file, an .npz file or a folder of images."
        )
    return {"evaluate": True, "eval_file": Path(wanted)}


def flag_of(key: str) -> str:
    """In transformers.js's spelling, if that is where it comes from."""
    return f"--{key}" if key in OF_WEIGHTS else f"--{key.replace('_', '-')}"


def listed(words: list[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else words[0]
