"""What `build.toml` may hold: the `kernels` schema's CPU part, and a `[modelkiln]` table."""

import difflib
import re
from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from modelkiln.nativebuild.tiers import TIER_NAMES

NEWEST_EDITION = 5

# What `link` may name, and CMake's term for it.
LINKS = {"threads": "Threads::Threads", "dl": "${CMAKE_DL_LIBS}", "m": "m"}

_OTHER_BACKENDS = ("cuda", "rocm", "xpu", "metal")


class NotSupportedError(ValueError):
    """A value that is valid in the `kernels` schema, but that this builder cannot honour."""


def suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(choices)}."


def literal_text(text: str) -> str:
    """Refuse the few things that no quoting keeps literal in a CMake list."""
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} is empty or has a control character.")
    if ";" in text or "$<" in text or "$(" in text or text.count("[") != text.count("]"):
        raise ValueError(
            f"CMake would not read {text!r} as plain text. "
            "Leave out ';', '$<', '$(' and unpaired square brackets."
        )
    return text


def _flag(text: str) -> str:
    if text.startswith(("-march=", "-mcpu=")):
        raise ValueError(
            f"{text} would clash with each tier's own instruction set. "
            "Remove it, and choose tiers with cpu-tiers in [modelkiln]."
        )
    return literal_text(text)


def _backend(name: str) -> str:
    if name in _OTHER_BACKENDS:
        raise NotSupportedError(f"the {name} back end is not supported. Only cpu is.")
    if name != "cpu":
        raise ValueError(f"{name!r} is not a back end. {suggestion(name, ['cpu'])}")
    return name


def _no_dependencies(names: list[str]) -> list[str]:
    if names:
        raise NotSupportedError(f"dependencies are not supported ({', '.join(names)}). Use [].")
    return names


def _edition(number: int) -> int:
    if number > NEWEST_EDITION:
        raise NotSupportedError(
            f"edition {number} is not supported; {NEWEST_EDITION} is the newest."
        )
    return number


def _one_of(choices: Collection[str], what: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(f"{name!r} is not {what}. {suggestion(name, choices)}")
        return name

    return AfterValidator(check)


def _spelled(pattern: str, rule: str) -> AfterValidator:
    def check(name: str) -> str:
        if not re.fullmatch(pattern, name, re.ASCII):
            raise ValueError(f"{name!r} should be {rule}.")
        return name

    return AfterValidator(check)


_Text = Annotated[str, AfterValidator(literal_text)]
_Backend = Annotated[str, AfterValidator(_backend)]
_Links = list[Annotated[str, _one_of(LINKS, "a library that can be linked")]]
_Identifier = Annotated[str, _spelled(r"[A-Za-z_]\w*", "a C identifier")]
_Name = Annotated[str, _spelled(r"\w[\w-]*", "letters, digits, dashes and underscores")]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, alias_generator=lambda key: key.replace("_", "-")
    )
    # Keys that the `kernels` schema has here, and this builder refuses by name.
    unsupported: ClassVar[tuple[str, ...]] = ()


class Hub(Table):
    repo_id: str | None = None
    branch: str | None = None


class General(Table):
    unsupported = ("kernel-depends", *_OTHER_BACKENDS)

    name: Annotated[
        str, _spelled(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", "lower case words joined by dashes")
    ]
    backends: list[_Backend] = Field(min_length=1)
    version: int | None = Field(default=None, ge=0)
    license: str | None = None
    edition: Annotated[int, Field(ge=1), AfterValidator(_edition)] | None = None
    upstream: str | None = None
    source: str | None = None
    python_depends: list[str] = []
    hub: Hub | None = None


class Sources(Table):
    src: list[str] = Field(min_length=1)
    include: list[_Text] = []
    cxx_flags: list[Annotated[str, AfterValidator(_flag)]] = []


class Kernel(Sources):
    unsupported = (
        "cuda-capabilities",
        "cuda-flags",
        "cuda-minver",
        "rocm-archs",
        "hip-flags",
        "sycl-flags",
    )

    backend: _Backend
    depends: Annotated[list[str], AfterValidator(_no_dependencies)]


class Library(Table):
    """The plain C library that all kernels are linked into, once for each tier."""

    name: _Identifier | None = None
    folder: _Name = "variants"
    link: _Links = []


class Module(Sources):
    """A Python extension, compiled for the baseline tier alone."""

    name: _Identifier
    link: _Links = []


class Modelkiln(Table):
    cpu_tiers: list[Annotated[str, _one_of(TIER_NAMES, "a CPU tier")]] = Field(
        default=list(TIER_NAMES), min_length=1
    )
    library: Library = Library()
    pybind11: Module | None = None


class BuildToml(Table):
    unsupported = ("tvm-ffi", "torch", "torch-noarch")

    general: General
    kernel: dict[_Name, Kernel] = Field(min_length=1)
    modelkiln: Modelkiln = Modelkiln()


_TABLES: dict[tuple[Any, ...], type[Table]] = {
    (): BuildToml,
    ("general",): General,
    ("general", "hub"): Hub,
    ("modelkiln",): Modelkiln,
    ("modelkiln", "library"): Library,
    ("modelkiln", "pybind11"): Module,
}


def table_at(keys: tuple[str | int, ...]) -> type[Table]:
    return Kernel if keys[:1] == ("kernel",) else _TABLES[keys]
