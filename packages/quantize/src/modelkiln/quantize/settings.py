"""The modes and methods, and one checked choice among them."""

from dataclasses import dataclass

from modelkiln.contract import InputError
from modelkiln.contract.cpu import thread_count


@dataclass(frozen=True)
class Mode:
    bits: int
    head_bits: tuple[int, ...]  # the widths that the output head may have
    accuracy_level: int | None  # of MatMulNBits: 4 lets a runtime round activations to int8


MODES = {
    "q4": Mode(bits=4, head_bits=(4, 8), accuracy_level=4),
    "q8w": Mode(bits=8, head_bits=(8,), accuracy_level=None),
}
METHODS = ("rtn",)


@dataclass(frozen=True)
class Settings:
    mode: str
    method: str
    head_bits: int
    threads: int

    @classmethod
    def checked(cls, mode: str, method: str, head_bits: int, threads: int | None) -> "Settings":
        if mode not in MODES:
            raise InputError(f"There is no mode {mode!r}. Choose one of: {', '.join(MODES)}.")
        if method not in METHODS:
            raise InputError(f"There is no method {method!r}. Choose one of: {', '.join(METHODS)}.")
        allowed = MODES[mode].head_bits
        if type(head_bits) is not int or head_bits not in allowed:
            raise InputError(
                f"Mode {mode} takes --head-bits {' or '.join(map(str, allowed))}, "
                f"not {head_bits!r}."
            )
        return cls(mode, method, head_bits, thread_count(threads))
