"""An engine's plan, as `plan.json` holds it. csrc/runner_abi.h says what each operation does."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from modelkiln.contract.errors import DamagedFileError
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.engine.limits import Limits

PLAN, WEIGHTS = "plan.json", "weights.bin"
DRAFT_FOLDER = "eagle"  # in an engine's, with the same two files for its EAGLE draft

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

_Reader = Callable[[Any], Any]  # of a JSON value; raises ValueError for one of another form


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

    @property
    def matrix_bytes(self) -> int:
        """Of its part of the checkpoint. A rotary's tables are no such part."""
        return self.weight.nbytes if self.weight and self.modules else 0


def linear_bytes(ops: Iterable[Op]) -> int:
    """What these operations read for each step."""
    return sum(op.weight.nbytes for op in ops if op.kind == "linear" and op.weight)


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

    @property
    def hidden_size(self) -> int:
        """The width of an embedding, or 0 if the plan looks none up."""
        return next((op.out.width for op in self.ops if op.kind == "embed" and op.out), 0)

    def write(self, path: Path) -> None:
        write_json(path, asdict(self) | {"ops": [_written_op(op) for op in self.ops]})

    @classmethod
    def read(cls, path: Path) -> "Plan":
        """Every field has its type. The runner checks the numbers."""
        found = read_json(path)
        try:
            plan = cls(
                mode=_text(found["mode"]),
                limits=Limits(**found["limits"]),
                kv_dtype=_one_of(*KV_BYTES)(found["kv_dtype"]),
                buffer_widths=_list_of(_integer)(found["buffer_widths"]),
                logits=_view(found["logits"]),
                ops=_list_of(_read_op)(found["ops"]),
                long_rope_after=_integer(found.get("long_rope_after", 0)),
            )
            views = [plan.logits, *(v for op in plan.ops for v in (op.out, op.a, op.b, op.c) if v)]
            if max(plan.buffer_widths) > max(view.offset + view.width for view in views):
                raise ValueError("a buffer is wider than anything that it holds")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedFileError(
                f"{path} is not a valid plan ({error}). Build the engine again."
            ) from error
        return plan


def _written_op(op: Op) -> dict[str, Any]:
    """Without whatever has its default."""
    given = {f.name: getattr(op, f.name) for f in fields(op) if getattr(op, f.name) != f.default}
    return {
        name: value[:-1] if isinstance(value, Tensor) and value.blocks == PLAIN else value
        for name, value in given.items()
    }


def _read_op(found: dict[str, Any]) -> Op:
    implied = {"activation": "silu"} if found.get("gated") else {}  # older plans name none
    op = Op(**{name: _READERS[name](value) for name, value in (implied | found).items()})
    if op.kind == "attention" and op.head_size < 1:
        raise ValueError("an attention has no head_size")
    return op


def _of_type(*types: type) -> _Reader:
    def read(value: Any) -> Any:
        if type(value) not in types or (type(value) is int and abs(value) >> 63):
            raise ValueError(f"{value!r:.60} stands for a value of type {types[0].__name__}")
        return value

    return read


def _one_of(*choices: object) -> _Reader:
    def read(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{value!r:.60} is none of {', '.join(map(str, choices))}")
        return value

    return read


def _list_of(read: _Reader) -> _Reader:
    return lambda value: tuple(map(read, _list(value)))


def _record(kind: Callable[..., Any], *readers: _Reader) -> _Reader:
    """From a list, which may leave out the last fields if they have defaults."""

    def read(value: Any) -> Any:
        if len(_list(value)) > len(readers):
            raise ValueError(f"{value!r:.60} is too long")
        return kind(*map(operator.call, readers, value))

    return read


_integer, _text, _flag, _list = map(_of_type, (int, str, bool, list))
_view = _record(View, _integer, _integer, _integer)
_blocks = _record(Blocks, _one_of(*BLOCK_SIZES), _one_of("fp16", "fp32"), _flag)
_tensor = _record(Tensor, _integer, _one_of(*BITS_PER_WEIGHT), _integer, _integer, _blocks)
_READERS: dict[str, _Reader] = {
    "kind": _one_of(*get_args(Kind)),
    "activation": _one_of(*get_args(Activation)),
    "layer": _text,
    **dict.fromkeys(("modules", "nodes"), _list_of(_text)),
    **dict.fromkeys(("module_rows", "axis_ends"), _list_of(_integer)),
    **dict.fromkeys(("out", "a", "b", "c"), _view),
    **dict.fromkeys(("weight", "bias", "norm", "shift"), _tensor),
    **dict.fromkeys(("gated", "int8_input", "interleaved"), _flag),
    **dict.fromkeys(("head_size", "window"), _integer),
    **dict.fromkeys(("epsilon", "scale", "cap"), _of_type(float, int)),
}
