"""What is known of each operator: its name, and which of its inputs and outputs share a type."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import onnx
import onnx_ir as ir

from modelkiln.contract import InputError

_FLOAT, _HALF = "tensor(float)", "tensor(float16)"

# onnxruntime's own operators, of which onnx has no schema. A letter for each input and output:
# T is the float type that the node computes in, f is always float32, and i is anything else.
_FUSED = {
    "Attention": ("TTTiTTi", "TT"),
    "BiasGelu": ("TT", "T"),
    "BiasSoftmax": ("TT", "T"),
    "EmbedLayerNormalization": ("iiTTTTTii", "TiT"),
    "FastGelu": ("TT", "T"),
    "FusedMatMul": ("TT", "T"),
    "GatherBlockQuantized": ("iiTi", "T"),
    "Gelu": ("T", "T"),
    "GroupQueryAttention": ("TTTTTiiTTiTTffTTi", "TTTT"),
    "MatMulBnb4": ("TiT", "T"),
    "MatMulNBits": ("TiTTiT", "T"),
    "MultiHeadAttention": ("TTTTiTTTii", "TTTT"),
    "QuickGelu": ("T", "T"),
    "RotaryEmbedding": ("TiTT", "T"),
    "SimplifiedLayerNormalization": ("TT", "Tf"),
    "SkipLayerNormalization": ("TTTTT", "TffT"),
    "SkipSimplifiedLayerNormalization": ("TTTT", "TffT"),
}
_FUSED_TYPES = {"T": (_FLOAT, _HALF), "f": (_FLOAT,), "i": ()}


@dataclass(frozen=True)
class Signature:
    """The type parameter of each input and output. The last of each repeats."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, tuple[str, ...]]

    def input(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]

    def takes_half(self, parameter: str) -> bool:
        return _HALF in self.allowed.get(parameter, ())

    def only_type(self, parameter: str) -> ir.DataType | None:
        choices = self.allowed.get(parameter, (parameter,))
        if len(choices) != 1 or not choices[0].startswith("tensor("):
            return None
        return ir.DataType[choices[0].removeprefix("tensor(").removesuffix(")").upper()]


def signature(node: ir.Node, opsets: Mapping[str, int]) -> Signature | None:
    return _signature(node.domain, node.op_type, opsets.get(node.domain, 1))


@cache
def _signature(domain: str, op_type: str, version: int) -> Signature | None:
    with suppress(onnx.defs.SchemaError):
        schema = onnx.defs.get_schema(op_type, version, domain)
        return Signature(
            tuple(formal.type_str for formal in schema.inputs),
            tuple(formal.type_str for formal in schema.outputs),
            {
                rule.type_param_str: tuple(rule.allowed_type_strs)
                for rule in schema.type_constraints
            },
        )
    if domain in ("", "com.microsoft") and op_type in _FUSED:
        inputs, outputs = _FUSED[op_type]
        return Signature(tuple(inputs), tuple(outputs), _FUSED_TYPES)
    return None


def check_operators(names: Collection[str], models: Iterable[ir.Model] = ()) -> None:
    """Refuse a name that is no operator of onnx, of onnxruntime, or of one of `models`."""
    if not names:
        return
    known = {*_FUSED, *(schema.name for schema in onnx.defs.get_all_schemas_with_history())}
    known |= {node.op_type for model in models for node in model.graph.all_nodes()}
    for name in names:
        if name in known or name in _runtime_operators():
            continue
        spellings = {word.lower(): word for word in sorted(known)}
        close = difflib.get_close_matches(name.lower(), spellings, n=1)
        hint = f"Did you mean {spellings[close[0]]}?" if close else "Name types such as Conv."
        raise InputError(f"The operator block list has {name!r}, which is no operator. {hint}")


def _runtime_operators() -> set[str]:
    try:
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
    except ImportError:
        return set()
    return {schema.name for schema in get_all_operator_schema()}
