"""The inputs that a user gives a graph, and whether it takes them (the `onnx` extra)."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract.errors import DamagedFileError, InputError

Feed = dict[str, npt.NDArray[Any]]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Port:
    """An input or an output, described as onnxruntime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


def read_inputs(path: Path) -> Feed:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise InputError(f"Cannot read the inputs {path}: {error.strerror or error}.") from error
    except MemoryError as error:  # NumPy reserves what an array's header asks for
        raise DamagedFileError(f"{path} is damaged, or too large for memory: {error}.") from error
    except Exception as error:  # zipfile, its codecs and NumPy's header parser each have their own
        raise DamagedFileError(
            f"{path} is not an .npz file of plain arrays. Write it with numpy.savez."
        ) from error


def parse_shape(text: str) -> tuple[str, list[int]]:
    """One `--shape`: the name of an input or of an axis, and its sizes."""
    # onnxslim's own flag has a colon, and trtexec's an x.
    found = re.fullmatch(r"(.+)[=:]\s*(\d{1,12}(?:\s*[,x]\s*\d{1,12})*)", text.strip())
    if found is None:
        raise InputError(
            f"--shape must look like pixel_values=1,3,224,224 or batch_size=2, not {text!r}."
        )
    return found[1].strip(), [int(size) for size in re.split("[,x]", found[2])]


def takes(value: ir.Value, array: npt.NDArray[Any]) -> bool:
    """Whether `array` can be the input `value`, once its numbers have the input's type."""
    if not isinstance(value.type, ir.TensorType):
        return False
    kinds = "biuf" if value.type.dtype.is_floating_point() else "biu"
    return array.dtype.kind in kinds and fits(array.shape, value)


def fits(shape: Shape, value: ir.Value) -> bool:
    axes = axes_of(value)
    agree = (not isinstance(a, int) or a == size for a, size in zip(axes, shape, strict=False))
    return value.shape is None or (len(axes) == len(shape) and all(agree))


def axes_of(value: ir.Value) -> list[int | str | None]:
    sizes = [size if isinstance(size, int) else size.value for size in value.shape or ()]
    return [None if isinstance(size, int) and size < 0 else size for size in sizes]


def port_of(value: ir.Value) -> Port:
    kind = f"tensor({value.dtype.name.lower()})" if value.dtype else ""
    sizes = [size if isinstance(size, int) else size.value for size in value.shape or ()]
    return Port(
        value.name or "", f"seq({kind})" if isinstance(value.type, ir.SequenceType) else kind, sizes
    )
