"""An engine's plan, as `plan.json` holds it. csrc/runner_abi.h says what each operation does."""

import operator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from modelkiln.contract.errors import DamagedFileError
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.engine.limits import Limits as Limits
from modelkiln.engine.limits import check_limit as check_limit

PLAN, WEIGHTS = "plan.json", "weights.bin"

PANEL = 32  # rows of a packed matrix that are stored together
BLOCK = 32  # quantized weights that share a scale, unless a tensor says otherwise
BLOCK_SIZES = (16, 32, 64, 128, 256)

Kind = Literal[
    "embed",
    "hidden_in",
    "norm",
    "linear",
    "rotary",
    "attention",
    "add",
    "multiply",
    "sigmoid",
    "select",
    "tap",
    "position",
    "map",
    "concat",
    "top_k",
]
Activation = Literal["identity", "silu", "gelu_tanh", "gelu_erf"]
Storage = Literal["fp32", "fp16", "bf16", "q8", "q4"]

# With the scales of plain blocks.
BITS_PER_WEIGHT: dict[Storage, float] = {"fp32": 32, "fp16": 16, "bf16": 16, "q8": 8.5, "q4": 4.5}
KV_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}


class View(NamedTuple):
    buffer: int
    offset: int
    width: int


class Blocks(NamedTuple):
    """How a quantized matrix's codes become weights."""

    size: int = BLOCK
    scales: Literal["fp16", "fp32"] = "fp16"
    zero_points: bool = False


PLAIN = Blocks()


class Tensor(NamedTuple):
    offset: int  # bytes into the weights
    storage: Storage
    rows: int
    columns: int
    blocks: Blocks = PLAIN

    @property
    def nbytes(self) -> int:
        """Of its numbers, scales and zero points, without the padding of a panel."""
        if self.blocks == PLAIN:
            return int(self.rows * self.columns * BITS_PER_WEIGHT[self.storage] / 8)
        size, scales, zero_points = self.blocks
        header = (4 if scales == "fp32" else 2) + zero_points
        codes = self.columns // 2 if self.storage == "q4" else self.columns
        return self.rows * (codes + header * -(-self.columns // size))

    @property
    def label(self) -> str:
        """Such as "q4", or "q4/128+zp" for blocks of 128 with zero points."""
        size, scales, zero_points = self.blocks
        notes = (f"/{size}" * (size != BLOCK), "+zp" * zero_points, "+fp32" * (scales == "fp32"))
        return self.storage + "".join(notes)


@dataclass(frozen=True)
class Op:
    kind: Kind
    modules: tuple[str, ...] = ()  # the checkpoint's names for the matrices in `weight`, in order
    # In a linear whose graph names its modules: where each matrix starts and ends among its
    # module's outputs. A checkpoint may have one module for Q, K and V.
    module_rows: tuple[int, ...] = ()
    layer: str = ""  # the checkpoint's name for the decoder layer whose result `out` is
    nodes: tuple[str, ...] = ()  # the ONNX nodes that it stands for, if the build kept their names
    out: View | None = None
    a: View | None = None
    b: View | None = None
    c: View | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    norm: Tensor | None = None
    shift: Tensor | None = None
    activation: Activation = "identity"
    gated: bool = False
    int8_input: bool = False
    interleaved: bool = False
    head_size: int = 0
    window: int = 0
    axis_ends: tuple[int, int] = (0, 0)
    epsilon: float = 0.0
    scale: float = 1.0
    cap: float = 0.0


@dataclass(frozen=True)
class Plan:
    mode: str
    limits: Limits
    kv_dtype: str
    buffer_widths: tuple[int, ...]
    logits: View
    ops: tuple[Op, ...]
    # LongRoPE, unless 0. The rotary tables hold this many positions with the short factors, and
    # then the long ones. Every row of a longer sequence adds this to its position.
    long_rope_after: int = 0

    def write(self, path: Path) -> None:
        write_json(path, asdict(self) | {"ops": [_written_op(op) for op in self.ops]})

    @classmethod
    def read(cls, path: Path) -> "Plan":
        """The runner checks the numbers."""
        found = read_json(path)
        try:
            return cls(
                mode=found["mode"],
                limits=Limits(**found["limits"]),
                kv_dtype=found["kv_dtype"],
                buffer_widths=tuple(found["buffer_widths"]),
                logits=View(*found["logits"]),
                ops=tuple(map(_read_op, found["ops"])),
                long_rope_after=operator.index(found.get("long_rope_after", 0)),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedFileError(
                f"{path} is not a valid plan ({error}). Build the engine again."
            ) from error


def _written_op(op: Op) -> dict[str, Any]:
    """Without whatever has its default."""
    given = {f.name: getattr(op, f.name) for f in fields(op) if getattr(op, f.name) != f.default}
    return {
        name: value[:-1] if isinstance(value, Tensor) and value.blocks == PLAIN else value
        for name, value in given.items()
    }


def _read_op(found: dict[str, Any]) -> Op:
    implied = {"activation": "silu"} if found.get("gated") else {}  # older plans name none
    return Op(**{name: _parse(name, value) for name, value in (implied | found).items()})


def _parse(name: str, value: Any) -> Any:
    if name in ("out", "a", "b", "c"):
        return View(*value)
    if name in ("weight", "bias", "norm", "shift"):
        offset, storage, rows, columns, *blocks = value
        return Tensor(offset, storage, rows, columns, *(Blocks(*found) for found in blocks))
    return tuple(value) if isinstance(value, list) else value
