"""A checkpoint's tensors as references into its files. Each must be used, and none is loaded."""

from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import DamagedFileError, UnsupportedError, progress
from modelkiln.export.layout import weight_files
from modelkiln.export.pickle_file import read_pickle
from modelkiln.export.safetensors_file import StoredTensor, read_header

_DTYPES = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16}
_INTEGER_BYTES = {"I64": 8, "I32": 4}
_COMPARE_BYTES = 1 << 20

# Buffers that old versions of transformers saved. They follow from the config.
_DERIVED = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    ".attn.bias",
    ".attn.masked_bias",
)


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, StoredTensor] = {}
        for file in weight_files(folder):
            read = read_pickle if file.endswith(".bin") else read_header
            for name, tensor in read(folder / file).items():
                if name in self._stored:
                    raise DamagedFileError(
                        f"Tensor {name!r} is in both {self._stored[name].path} and {file}. "
                        "Download or save the checkpoint again."
                    )
                self._stored[name] = tensor
        self._unused = {name for name in self._stored if not name.endswith(_DERIVED)}
        self._ties: dict[tuple[str, str], tuple[str, str]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def restore_prefix(self, prefix: str, head: str) -> None:
        """Give the names their `prefix` if none has it, as in a model saved without `head`."""
        if any(name.startswith(f"{prefix}.") for name in self._stored):
            return
        names = {old: old if old.startswith(head) else f"{prefix}.{old}" for old in self._stored}
        self._stored = {names[old]: tensor for old, tensor in self._stored.items()}
        self._unused = {names[old] for old in self._unused}

    def take(
        self, name: str, shape: tuple[int, ...], rows: range | None = None
    ) -> ir.TensorProtocol:
        """The tensor `name`, which the config says has `shape`; or only those `rows` of it."""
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
        dtype, rows = _DTYPES[stored.dtype], rows or range(shape[0])
        kept = ir.Shape([len(rows), *shape[1:]])
        if stored.strides:
            return ir.LazyTensor(lambda: _gathered(stored, dtype, rows), dtype, kept, name=name)
        row_bytes = stored.nbytes // shape[0]
        return ir.ExternalTensor(
            stored.path.name,
            stored.offset + rows.start * row_bytes,
            len(rows) * row_bytes,
            dtype,
            shape=kept,
            name=name,
            base_dir=stored.path.parent,
        )

    def integers(self, name: str, count: int) -> npt.NDArray[np.int64]:
        """The vector `name`, read at once."""
        stored = self._stored.get(name)
        size = _INTEGER_BYTES.get(stored.dtype) if stored else None
        if stored is None or size is None or stored.nbytes != count * size:
            found = f"{stored.dtype} {list(stored.shape)}" if stored else "none"
            raise DamagedFileError(
                f"config.json calls for a tensor {name!r} of {count:,} integers, and "
                f"{self._folder} has {found}. Check that the config and weights belong together."
            )
        self._unused.discard(name)
        return np.fromfile(stored.path, f"<i{size}", count, offset=stored.offset).astype(np.int64)

    def ignore(self, name: str) -> bool:
        """Count `name` as used, and say whether it exists."""
        self._unused.discard(name)
        return name in self

    def tie(self, table: str, head: str) -> tuple[str, str]:
        """The tensors to take for a tied embedding and head, which may be under either or both."""
        if (table, head) not in self._ties:
            self._ties[table, head] = self._tie(table, head)
        return self._ties[table, head]

    def _tie(self, table: str, head: str) -> tuple[str, str]:
        if head not in self:
            return table, table
        if table not in self:
            return head, head
        if self._drop_if_copy(head, table):
            return table, table
        progress.note(
            f"tie_word_embeddings is set, but {head} differs from {table}. "
            "Both are kept, as in transformers."
        )
        return table, head

    def _drop_if_copy(self, name: str, original: str) -> bool:
        """Count `name` as used if it repeats `original` exactly, and say whether it does."""
        one, other = self._stored[name], self._stored[original]
        if (one.dtype, one.shape, one.strides) != (other.dtype, other.shape, other.strides):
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
        listed = some_of(sorted(self._unused))
        raise UnsupportedError(
            f"{self._folder} has tensors that its config.json has no use for: {listed}. Leaving "
            "them out could change the model; check that the config and weights belong together."
        )


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _gathered(stored: StoredTensor, dtype: ir.DataType, rows: range) -> ir.TensorProtocol:
    assert stored.strides
    data = np.fromfile(stored.path, np.uint8, stored.nbytes, offset=stored.offset)
    strides = [stride * int(dtype.itemsize) for stride in stored.strides]
    view = np.ndarray(stored.shape, dtype.numpy(), data, strides=strides)
    return ir.Tensor(np.ascontiguousarray(view[rows.start : rows.stop]), dtype)
