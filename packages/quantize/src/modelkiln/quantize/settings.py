"""The options, which modes take each, and one checked choice among them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.contract import InputError
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.sizes import parse_size
from modelkiln.quantize.modes import (
    BLOCK_SIZES,
    BLOCKS,
    BNB4,
    DEFAULT_HEAD_BITS,
    DYNAMIC,
    METHODS,
    OVERRIDES,
    QUANT_TYPES,
    STATIC,
    Mode,
)
from modelkiln.quantize.modes import MODES as MODES

if TYPE_CHECKING:
    from modelkiln.contract.operator_library import OperatorLibrary

EVERY_PART = "*"

Names = str | Iterable[str] | None
Overrides = tuple[tuple[str, str], ...]  # each pattern and its mode


@dataclass(frozen=True)
class Settings:
    """One mode and its options. None is an option that was not given, or is for other modes."""

    mode: str
    method: str = METHODS[0]
    head_bits: int = DEFAULT_HEAD_BITS
    threads: int = 1
    op_block_list: tuple[str, ...] = ()
    fp16_cache: bool = False
    inputs: Path | None = None
    overrides: Overrides = ()
    block_size: int | None = None
    is_symmetric: bool | None = None
    accuracy_level: int | None = None
    quant_type: int | None = None
    per_channel: bool | None = None
    reduce_range: bool | None = None
    calibration: Path | None = None
    target_size: int | None = None
    evaluate: bool = False
    eval_file: Path | None = None
    max_kl: float | None = None
    min_sqnr: float | None = None
    so_library: Path | None = None
    head_pinned: bool = False  # `head_bits` was given, so a size budget may not choose it

    @classmethod
    def checked(
        cls,
        mode: str,
        method: str = METHODS[0],
        head_bits: int | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> "Settings":
        return cls.of_modes([mode], threads, method=method, head_bits=head_bits, **options)[0]

    @classmethod
    def of_modes(cls, modes: Names, threads: int | None = None, **options: Any) -> list["Settings"]:
        """Each mode with the options that it takes. One that none takes is refused."""
        names = split_names(modes)
        for name in names or [""]:
            if name not in MODES:
                raise InputError(f"There is no mode {name!r}. Choose one of: {', '.join(MODES)}.")
        whole = cls("", threads=thread_count(threads), **read_options(options))
        unset = {key: getattr(cls(""), key) for key in _TAKERS}
        for key, default in unset.items():
            if getattr(whole, key) != default and not any(takes(n, key, whole) for n in names):
                raise _not_taken(key, names, whole)
        chosen = [
            replace(
                whole, mode=name, **{k: v for k, v in unset.items() if not takes(name, k, whole)}
            )
            for name in names
        ]
        for settings in chosen:
            settings._check()
        return chosen

    @property
    def calibrates_blocks(self) -> bool:
        return self.method == "gptq" or self.target_size is not None

    @cached_property
    def library(self) -> "OperatorLibrary | None":
        if self.so_library is None:
            return None
        from modelkiln.contract.operator_library import OperatorLibrary

        return OperatorLibrary.load(self.so_library)

    def _check(self) -> None:
        mode = MODES[self.mode]
        if mode.scheme != STATIC:
            return
        if self.calibration is None:
            raise InputError(
                f"Mode {self.mode} measures activations. "
                "Give it --calibration: a folder of images or an .npz file."
            )
        for pattern, target in self.overrides:
            if target != "fp32":
                raise InputError(
                    f"Mode {self.mode} can only leave nodes alone. "
                    f"Write --override '{pattern}=fp32', not {target}."
                )


# The modes that take each option. Every mode takes those that are not here.
_TAKERS: dict[str, Callable[[Mode], bool]] = {
    "method": lambda mode: mode.scheme == BLOCKS,
    "head_bits": lambda mode: len(mode.head_bits) > 1,
    "fp16_cache": lambda mode: mode.half,
    "inputs": lambda mode: mode.half,
    "block_size": lambda mode: mode.scheme in (BLOCKS, BNB4),
    "is_symmetric": lambda mode: mode.scheme == BLOCKS,
    "accuracy_level": lambda mode: mode.scheme == BLOCKS,
    "quant_type": lambda mode: mode.scheme == BNB4,
    "per_channel": lambda mode: mode.scheme in (DYNAMIC, STATIC),
    "reduce_range": lambda mode: mode.scheme in (DYNAMIC, STATIC),
    "target_size": lambda mode: mode.scheme == BLOCKS and mode.bits == 4,
    "calibration": lambda mode: mode.scheme == STATIC,
}
# These shape a weight's format, so the mode of an override takes them too.
_OF_WEIGHTS = (
    "block_size",
    "is_symmetric",
    "accuracy_level",
    "quant_type",
    "per_channel",
    "reduce_range",
)


def takes(mode: str, option: str, given: Settings | None = None) -> bool:
    """Whether `option` has a bearing on `mode`, beside the other options `given`."""
    test, given = _TAKERS.get(option), given or Settings(mode)
    if test is None or test(MODES[mode]):
        return True
    if option == "calibration":
        asked = {"method": given.method == "gptq", "target_size": given.target_size is not None}
        return any(on and takes(mode, key) for key, on in asked.items())
    return option in _OF_WEIGHTS and any(test(OVERRIDES[name]) for _, name in given.overrides)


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
            raise InputError(f"{_flag(key)} takes {choices}, not {read[key]!r}.")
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
            raise InputError(f"{_flag(key)} names {read[key]}, which does not exist.")
    return read | _evaluation(read.get("evaluate"), read.get("max_kl"), read.get("min_sqnr"))


_CHOICES: dict[str, Sequence[int]] = {
    "head_bits": (4, 8),
    "block_size": BLOCK_SIZES,
    "accuracy_level": range(5),
    "quant_type": range(len(QUANT_TYPES)),
    "is_symmetric": (True, False),
    "per_channel": (True, False),
    "reduce_range": (True, False),
}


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


def _not_taken(key: str, modes: list[str], given: Settings) -> InputError:
    flag, others = _flag(key), [name for name in MODES if takes(name, key)]
    if key == "head_bits" and len(modes) == 1:
        if allowed := MODES[modes[0]].head_bits:
            return InputError(f"Mode {modes[0]} takes {flag} {allowed[0]}, not {given.head_bits}.")
        return InputError(f"Mode {modes[0]} rounds no weight to blocks. Leave {flag} out.")
    if key == "calibration":
        return InputError(
            f"{flag} is for --method gptq, --target-size and the mode {listed(others)}. "
            "Add one of those, or leave it out."
        )
    flag += f" {given.method}" if key == "method" else ""
    return InputError(
        f"{flag} is for the mode{'s' * (len(others) > 1)} {listed(others)}, "
        f"not {listed(modes, 'or')}. Leave it out."
    )


def _flag(key: str) -> str:
    """In transformers.js's spelling, if that is where it comes from."""
    return f"--{key}" if key in _OF_WEIGHTS else f"--{key.replace('_', '-')}"


def listed(words: list[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else words[0]
