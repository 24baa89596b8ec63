"""Loading the best variant that this machine can run, and saying why not a better one."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from modelkiln.contract import progress
from modelkiln.contract.devices import missing_device, missing_driver
from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.contract.locks import Hold
from modelkiln.contract.manifest import MANIFEST
from modelkiln.contract.payloads import Payload, read_payloads
from modelkiln.contract.variants import Variant, check_whole, cpu_features, find_variants, lacking

T = TypeVar("T")

# The loaded payloads. A library is never unloaded, and may open others beside it at any time.
_HELD: dict[Path, Hold] = {}


@dataclass(frozen=True)
class Candidate:
    variant: Variant
    folder: Path  # of variants or of payloads; it holds the CPU probe
    payload: Payload | None = None

    def answers_to(self, name: str) -> bool:
        """`cuda` stands for `cuda_v12` and `cuda_v13`, but `cpu` is one tier."""
        return name == self.variant.name or name == self.variant.backend != "cpu"


@dataclass(frozen=True)
class Loaded(Generic[T]):
    library: T
    variant: str
    backend: str
    passed_over: list[str] = field(default_factory=list)  # a sentence for each better variant


class Unusable(Exception):
    """Its text goes on from the variant's name. `expected` is a CPU that is merely older."""

    def __init__(self, reason: str, *, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected


def find_candidates(folder: Path) -> list[Candidate]:
    """The payloads, or else the built variants, in `folder`. Best first."""
    if (folder / MANIFEST).exists():
        return [Candidate(payload.variant, folder, payload) for payload in read_payloads(folder)]
    return [Candidate(variant, folder) for variant in find_variants(folder)]


def try_loading(candidate: Candidate, load: Callable[[Candidate], T], *, named: bool = False) -> T:
    """Raises `Unusable`. Nothing that needs more than this CPU has is ever loaded."""
    variant, payload = candidate.variant, candidate.payload
    try:
        if payload and payload.machine != (machine := os.uname().machine):
            raise Unusable(f"is built for {payload.machine}, and this machine is {machine}")
        if variant.requires and not variant.requires <= (
            features := cpu_features(candidate.folder)
        ):
            raise Unusable(lacking(variant, features), expected=True)
        if reason := missing_driver(variant.backend):
            raise Unusable(reason)
        if payload:
            payload.unpack()
        if not variant.library.is_file():
            raise Unusable(f"cannot be used: {variant.library} is missing")
        check_whole(variant.library)
        if reason := missing_device(variant, named=named):
            raise Unusable(reason)
        library = load(candidate)
        if payload:
            _HELD[payload.root] = Hold(payload.root / MANIFEST)
        return library
    except ModelkilnError as error:
        raise Unusable(f"cannot be used: {str(error).removesuffix('.')}") from error
    except (OSError, ImportError) as error:
        problem = f"{variant.library} does not load: {error}{_remedy(str(error))}"
        raise Unusable(f"cannot be used: {problem}") from error


def load_first(
    candidates: Iterable[Candidate], load: Callable[[Candidate], T], *, named: bool = False
) -> Loaded[T]:
    """The first that loads. `load` raises OSError or ImportError for one that does not."""
    reasons, surprises = [], []
    for candidate in candidates:
        variant = candidate.variant
        try:
            library = try_loading(candidate, load, named=named)
        except Unusable as unusable:
            reasons.append(f"{variant.name} {unusable}.")
            surprises += [] if unusable.expected else reasons[-1:]
            continue
        for reason in surprises:
            progress.warn(f"{reason} Using {variant.name}.")
        return Loaded(library, variant.name, variant.backend, reasons)
    raise RunnerError(" ".join(reasons))


def load_payload(
    folder: str | os.PathLike[str], variant: str | None = None, *, backend: str | None = None
) -> Loaded[Any]:
    """The best payload in a folder from `modelkiln native pack`, or the `variant` named.

    `backend` is cpu, cuda, rocm or oneapi, and keeps the choice to that. The result's `library` is
    the project's Python package, or a `ctypes.CDLL` for a plain C library.
    """
    packed = [Candidate(one.variant, Path(folder), one) for one in read_payloads(Path(folder))]
    wanted = [
        candidate
        for candidate in packed
        if (variant is None or candidate.answers_to(variant))
        and backend in (None, candidate.variant.backend)
    ]
    if not wanted:
        asked = " for ".join(repr(word) for word in (variant, backend) if word is not None)
        names = ", ".join(candidate.variant.name for candidate in packed)
        raise RunnerError(f"{folder} has no payload {asked}. It has: {names}.")
    return load_first(wanted, _open, named=(variant, backend) != (None, None))


def _open(candidate: Candidate) -> Any:
    assert candidate.payload is not None
    if candidate.variant.binding == "c":
        return ctypes.CDLL(str(candidate.variant.library))
    import importlib.util

    root = candidate.payload.root
    name = root.name.replace("-", "_")  # its own for each variant and build
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, root / "__init__.py")
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, RuntimeError):  # how tvm-ffi reports a failed dlopen
                raise ImportError(str(error)) from error
            raise
    return sys.modules[name]


def _remedy(problem: str) -> str:
    if "version `GLIBC" in problem or "version `CXXABI" in problem:
        return ". It was built on a newer system: build it on this one, or on an older one"
    if "cannot open shared object file" in problem:
        return ". Install that library, or put the payload's runtime archive beside it"
    return ". Build or install it again"
