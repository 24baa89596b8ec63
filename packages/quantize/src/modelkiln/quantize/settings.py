"""Which modes take each option, and one mode with those that it takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.contract import InputError
from modelkiln.contract.cpu import thread_count
from modelkiln.quantize.modes import (
    BLOCKS,
    BNB4,
    DEFAULT_HEAD_BITS,
    DYNAMIC,
    METHODS,
    MODES,
    OVERRIDES,
    STATIC,
    Mode,
)
from modelkiln.quantize.options import (
    OF_WEIGHTS,
    Names,
    Overrides,
    flag_of,
    listed,
    read_options,
    split_names,
)

if TYPE_CHECKING:
    from modelkiln.contract.operator_library import OperatorLibrary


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

    @property
    def level(self) -> int | None:
        """The accuracy level that is written: the one given, or else the mode's."""
        given = self.accuracy_level
        return MODES[self.mode].accuracy_level if given is None else given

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


def takes(mode: str, option: str, given: Settings | None = None) -> bool:
    """Whether `option` has a bearing on `mode`, beside the other options `given`."""
    test, given = _TAKERS.get(option), given or Settings(mode)
    if test is None or test(MODES[mode]):
        return True
    if option == "calibration":
        asked = {"method": given.method == "gptq", "target_size": given.target_size is not None}
        return any(on and takes(mode, key) for key, on in asked.items())
    return option in OF_WEIGHTS and any(test(OVERRIDES[name]) for _, name in given.overrides)


def _not_taken(key: str, modes: list[str], given: Settings) -> InputError:
    flag, others = flag_of(key), [name for name in MODES if takes(name, key)]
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
