"""The modes and methods, and one checked choice among them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from modelkiln.contract import InputError
from modelkiln.contract.cpu import thread_count


@dataclass(frozen=True)
class Mode:
    bits: int | None  # None leaves the weights floats
    head_bits: tuple[int, ...]  # the widths that the output head may have
    accuracy_level: int | None  # of MatMulNBits: 4 lets a runtime round activations to int8
    half: bool = False  # computes in float16


DEFAULT_HEAD_BITS = 8
MODES = {
    "q4": Mode(bits=4, head_bits=(4, 8), accuracy_level=4),
    "q8w": Mode(bits=8, head_bits=(8,), accuracy_level=None),
    "fp16": Mode(bits=None, head_bits=(), accuracy_level=None, half=True),
    "q4f16": Mode(bits=4, head_bits=(4, 8), accuracy_level=4, half=True),
}
METHODS = ("rtn",)

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Settings:
    mode: str
    method: str
    head_bits: int
    threads: int
    op_block_list: tuple[str, ...] = ()
    fp16_cache: bool = False
    inputs: Path | None = None

    @classmethod
    def checked(
        cls,
        mode: str,
        method: str,
        head_bits: int,
        threads: int | None,
        op_block_list: Names = None,
        fp16_cache: bool = False,
        inputs: Path | None = None,
    ) -> "Settings":
        if mode not in MODES:
            raise InputError(f"There is no mode {mode!r}. Choose one of: {', '.join(MODES)}.")
        if method not in METHODS:
            raise InputError(f"There is no method {method!r}. Choose one of: {', '.join(METHODS)}.")
        allowed = MODES[mode].head_bits
        if not allowed and head_bits != DEFAULT_HEAD_BITS:
            raise InputError(f"Mode {mode} rounds no weight to blocks. Leave --head-bits out.")
        if allowed and (type(head_bits) is not int or head_bits not in allowed):
            raise InputError(
                f"Mode {mode} takes --head-bits {' or '.join(map(str, allowed))}, "
                f"not {head_bits!r}."
            )
        for flag, given in (("--fp16-cache", fp16_cache), ("--inputs", inputs)):
            if given and not MODES[mode].half:
                halves = " and ".join(name for name, other in MODES.items() if other.half)
                raise InputError(f"{flag} is for the modes {halves}, not {mode}. Leave it out.")
        blocked = tuple(sorted(split_names(op_block_list)))
        return cls(mode, method, head_bits, thread_count(threads), blocked, fp16_cache, inputs)


def split_names(names: Names) -> list[str]:
    """Each name once, whether they come apart or joined by commas or spaces."""
    joined = names if isinstance(names, str) else " ".join(names or ())
    return list(dict.fromkeys(joined.replace(",", " ").split()))
