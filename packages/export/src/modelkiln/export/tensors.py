"""A checkpoint's tensors as references into its files. Each must be used, and none is loaded."""

from pathlib import Path

import onnx_ir as ir

from modelkiln.contract import DamagedFileError, UnsupportedError
from modelkiln.export.layout import weight_files
from modelkiln.export.safetensors_file import StoredTensor, read_header

_DTYPES = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16}
_COMPARE_BYTES = 1 << 20

# Buffers that old versions of transformers saved. They follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, StoredTensor] = {}
        for file in weight_files(folder):
            for name, tensor in read_header(folder / file).items():
                if name in self._stored:
                    raise DamagedFileError(
                        f"Tensor {name!r} is in both {self._stored[name].path} and {file}. "
                        "Download or save the checkpoint again."
                    )
                self._stored[name] = tensor
        self._unused = {name for name in self._stored if not name.endswith(_DERIVED)}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def take(self, name: str, shape: tuple[int, ...]) -> ir.ExternalTensor:
        """The tensor `name`, which the config says has `shape`."""
        stored = self._stored.get(name)
        if stored is None:
            raise DamagedFileError(
                f"{self._folder} has no tensor {name!r}, which its config.json calls for. "
                "Check that the config and the weights belong together."
            )
        if stored.dtype not in _DTYPES:
            raise UnsupportedError(
                f"Tensor {name!r} in {stored.path} has type {stored.dtype}. "
                f"Use a checkpoint in {', '.join(_DTYPES)}."
            )
        if stored.shape != shape:
            raise DamagedFileError(
                f"Tensor {name!r} in {stored.path} has shape {list(stored.shape)}, but config.json "
                f"calls for {list(shape)}. Check that the config and the weights belong together."
            )
        self._unused.discard(name)
        return ir.ExternalTensor(
            stored.path.name,
            stored.offset,
            stored.nbytes,
            _DTYPES[stored.dtype],
            shape=ir.Shape(shape),
            name=name,
            base_dir=stored.path.parent,
        )

    def drop_if_copy(self, name: str, original: str) -> bool:
        """Count `name` as used if it repeats `original` exactly, and say whether it does."""
        one, other = self._stored[name], self._stored[original]
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        with one.path.open("rb") as first, other.path.open("rb") as second:
            first.seek(one.offset)
            second.seek(other.offset)
            for done in range(0, one.nbytes, _COMPARE_BYTES):
                count = min(_COMPARE_BYTES, one.nbytes - done)
                if first.read(count) != second.read(count):
                    return False
        self._unused.discard(name)
        return True

    def refuse_unused(self) -> None:
        if not self._unused:
            return
        names = sorted(self._unused)
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        raise UnsupportedError(
            f"{self._folder} has tensors that its config.json has no use for: {listed}. Leaving "
            "them out could change the model; check that the config and weights belong together."
        )
