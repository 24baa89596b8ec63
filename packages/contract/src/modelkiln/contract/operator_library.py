"""A tvm-ffi library whose functions run graph nodes (the `operators` extra).

docs/operators.md gives the convention from a node to a function.
"""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from modelkiln.contract import variants
from modelkiln.contract.errors import InputError, RunnerError, UnsupportedError
from modelkiln.contract.manifest import hash_file, hash_json

SoLibrary = Annotated[
    Path | None,
    typer.Option(
        "--so-library",
        "--so_library",
        metavar="PATH",
        help="A tvm-ffi library, or a built project's folder. Graph nodes that it has a function "
        "for run in it, and the rest in onnxruntime.",
    ),
]

# The element types that NumPy and DLPack share.
DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_DECLINES = "_declines"
_TIERS = "variants"


def function_name(domain: str, op_type: str) -> str:
    prefix = "onnx" if domain in ("", "ai.onnx") else domain
    return re.sub(r"[^A-Za-z0-9]", "_", f"{prefix}_{op_type}")


@dataclass(frozen=True)
class Operator:
    """A library's function, bound to one node's attributes."""

    name: str
    function: Any
    attributes: Any

    def __call__(self, inputs: Sequence[Any], outputs: int) -> list[Any]:
        """NumPy arrays in and out. None stands for an optional input that is left out."""
        import numpy as np

        try:
            tensors = [None if array is None else _tensor(array) for array in inputs]
            results = self.function(tensors, self.attributes)
        except Exception as error:  # the library chooses the class
            raise RunnerError(f"{self.name} failed: {_sentence(error)}") from error
        ffi = import_module("tvm_ffi")
        if not (
            isinstance(results, Sequence)
            and len(results) == outputs
            and all(isinstance(r, ffi.Tensor) and r.device.type == "cpu" for r in results)
        ):
            raise RunnerError(
                f"{self.name} must return an Array of {outputs} Tensor in the CPU's memory, one "
                "for each of the node's outputs."
            )
        return [np.from_dlpack(result) for result in results]


class OperatorLibrary:
    def __init__(self, path: Path, module: Any, files: Mapping[str, Path], entry: str) -> None:
        """`files` are those of a copy, by their names in it. `entry` is the name that loads."""
        self.path, self._module, self._files, self._entry = path, module, files, entry

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """`path` is a shared library, or a folder that `modelkiln native build` has built in."""
        path = Path(path)
        if not path.exists():
            raise InputError(f"The operator library {path} does not exist.")
        tiers = _tiers_in(path) if path.is_dir() else _tiers_around(path)
        if tiers is None:
            return cls(path, _open(path), {path.name: path}, path.name)
        chosen = variants.choose_variant(
            tiers, None if path.is_dir() else path.resolve().parent.name
        )
        built = [variant for variant in variants.find_variants(tiers) if variant.backend == "cpu"]
        files = [tiers.absolute() / variants.PROBE]
        for variant in built if path.is_dir() else [chosen]:
            files += [variant.library, variant.library.with_name(variants.DESCRIPTION)]
        named = {
            f"{_TIERS}/{file.relative_to(tiers.absolute()).as_posix()}": file for file in files
        }
        return cls(path, _open(chosen.library), named, _TIERS)

    @property
    def digest(self) -> str:
        """Identifies the library's code, wherever it lies."""
        return hash_json({name: hash_file(file) for name, file in self._files.items()})

    def copy_to(self, folder: Path) -> str:
        """Copy the library with its CPU tiers. Returns the name in `folder` that `load` takes."""
        for name, file in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
        return self._entry

    def has(self, name: str) -> bool:
        return bool(self._module.implements_function(name))

    def bind(
        self, name: str, inputs: Sequence[Mapping[str, Any] | None], attributes: Mapping[str, Any]
    ) -> Operator | str:
        """The function for a node with such `inputs`, or the reason why it declines the node."""
        converted = import_module("tvm_ffi").convert(
            {key: _tensor(v) if hasattr(v, "__dlpack__") else v for key, v in attributes.items()}
        )
        if self.has(name + _DECLINES):
            try:
                reason = self._module.get_function(name + _DECLINES)(list(inputs), converted)
            except Exception as error:  # the library chooses the class
                raise RunnerError(f"{name}{_DECLINES} failed: {_sentence(error)}") from error
            if not isinstance(reason, str | None):
                raise RunnerError(f"{name}{_DECLINES} must return a String, not {reason!r}.")
            if reason:
                return str(reason)
        return Operator(name, self._module.get_function(name), converted)


def _tiers_in(folder: Path) -> Path:
    package = f"tvm-ffi*-cpu-{os.uname().machine}-linux/{_TIERS}"
    places = [folder, folder / _TIERS, *folder.glob(package), *folder.glob(f"build/{package}")]
    for place in places:
        if any(variant.binding == "tvm-ffi" for variant in variants.find_variants(place)):
            return place
    unbuilt = (folder / "build.toml").exists()
    command = shlex.join(["modelkiln", "native", "build", str(folder)])
    remedy = f"Run `{command}`." if unbuilt else "Give the .so file itself."
    raise InputError(f"{folder} holds no tvm-ffi library that is built for this CPU. {remedy}")


def _tiers_around(library: Path) -> Path | None:
    """The folder of tiers that `library` is one of. The CPU is asked before a tier is loaded."""
    library = library.resolve()
    if not library.with_name(variants.DESCRIPTION).is_file():
        return None
    folder = library.parent.parent
    return folder if any(one.library == library for one in variants.find_variants(folder)) else None


def _open(library: Path) -> Any:
    try:
        ffi = import_module("tvm_ffi")
    except ImportError as error:
        raise UnsupportedError(
            f"An operator library needs apache-tvm-ffi, which cannot be imported ({error}). "
            "Run `pip install apache-tvm-ffi`."
        ) from error
    if library.suffix != ".so":
        raise InputError(f"The operator library {library} must be a file whose name ends in .so.")
    try:
        variants.check_whole(library)
        return ffi.load_module(str(library.absolute()))
    except (OSError, RuntimeError) as error:
        raise RunnerError(
            f"The operator library {library} does not load: {_sentence(error)} "
            "Build it again, on this machine."
        ) from error


def _tensor(array: Any) -> Any:
    import numpy as np

    # DLPack's older protocol refuses a read-only array, and kernels expect dense, aligned ones.
    return import_module("tvm_ffi").from_dlpack(np.require(array, requirements=["C", "A", "W"]))


def _sentence(error: Exception) -> str:
    return f"{str(error).strip().removesuffix('.')}."
