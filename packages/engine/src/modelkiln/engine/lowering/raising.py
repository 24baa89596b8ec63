"""Raising what a graph spells out in ai.onnx operators to the fused operator that does the same.

Every node of a spelling is matched, with its attributes and constants. The fused node that takes
its place is then checked by its own rule.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from modelkiln.contract.onnx_weights import find_weight
from modelkiln.engine.lowering.operands import require
from modelkiln.engine.lowering.patterns import (
    Anything,
    Either,
    Found,
    Input,
    Integers,
    Named,
    Node,
    Number,
    Pattern,
    reshaped,
)
from modelkiln.engine.lowering.positions import BY_AXIS, picked

_MICROSOFT = "com.microsoft"
_ANY = Anything()
_LOWEST_HALF = -65504


def _unsqueezed(pattern: Pattern, *axes: int) -> Pattern:
    return Node("Unsqueeze", pattern, Integers(*axes))


# ---- Rows of a quantized table. The Casts that make floats of its codes are already bypassed.

_IDS = Anything("ids")
_FLAT = Node("Reshape", _IDS, Integers(-1))
_BYTES = Named("bytes", Node("Gather", Anything("codes"), _FLAT))
_POINTS = Node("Gather", Anything("zero points"), _FLAT)


def _nibbles(pairs: Pattern, axis: int) -> Pattern:
    high = Node("Floor", Node("Mul", pairs, Number(1 / 16)))
    return Node("Concat", Node("Sub", pairs, Node("Mul", high, Number(16))), high, axis=axis)


def _less_zero(codes: Pattern, middle: int, points: Pattern) -> Pattern:
    own = Node("Reshape", points, Integers(0, "blocks", 1))
    return Node("Sub", codes, Either(Named("zero", Number(middle)), own))


_PAIRS = Named("pairs", Node("Reshape", _BYTES, Integers(0, 0, "half block", 1)))
_NIBBLES = Node("Reshape", _nibbles(_PAIRS, 3), Integers(0, 0, "block"))
_POINT_PAIRS = Node("Reshape", _POINTS, Integers(0, "point bytes", 1))
_EVEN_POINTS = Node("Reshape", _nibbles(_POINT_PAIRS, 2), Integers(0, "points"))
_ODD_POINTS = Node("Slice", _EVEN_POINTS, Integers(0), Integers("blocks"), Integers(-1))
_LEVELS = Either(
    _less_zero(_NIBBLES, 8, Either(_EVEN_POINTS, _ODD_POINTS)), _less_zero(_BYTES, 128, _POINTS)
)
_SCALES = Node("Reshape", Node("Gather", Anything("scales"), _FLAT), Integers(0, 0, 1))
_ROWS_SHAPE = Node("Concat", Node("Shape", _IDS), Integers("width"), axis=0)
_ROWS = reshaped(Node("Mul", Named("levels", _LEVELS), _SCALES), _ROWS_SHAPE)


def _quantized_rows(root: ir.Node) -> ir.Value:
    found = _ROWS.match(root.outputs[0], {})
    gather, bits = found["bytes"].producer(), 4 if "pairs" in found else 8
    codes, scales, zero = (find_weight(found.get(name)) for name in ("codes", "scales", "zero"))
    dtype = zero.tensor.dtype if zero else found["levels"].dtype or ir.DataType.FLOAT
    require(dtype.is_floating_point(), "it subtracts from codes in integers")
    size = codes.shape[-1] * 8 // bits if codes and codes.shape else 0
    blocks = found["width"] / size if size else 0
    require(
        codes
        and scales
        and codes.shape[:-1] == scales.shape
        and scales.shape[1:] == (blocks,) == (found.get("blocks", blocks),)
        and (bits == 8 or found["block"] == 2 * found["half block"] == size),
        "it does not read stored blocks of codes with a scale each",
    )
    shape = _insert(root, "", "Constant", value_ints=[-1, found["width"] * bits // 8])
    inputs = [_insert(root, "", "Reshape", found["codes"], shape), found["ids"], found["scales"]]
    inputs += [found["zero points"]] if "zero points" in found else []
    root.name = gather.name
    root.metadata_props.update(gather.metadata_props)
    return _insert(root, _MICROSOFT, "GatherBlockQuantized", *inputs, bits=bits, block_size=size)


# ---- RMS norm

_X = Anything("input")
_MEAN_SQUARE = Node("ReduceMean", Node("Pow", _X, Number(2)), Integers(-1))
_SIZE = Node("Sqrt", Node("Add", _MEAN_SQUARE, Number("epsilon")))
_RMS_NORM = Node("Mul", Node("Div", _X, _SIZE), Anything("gain"))


def _rms_norm(root: ir.Node) -> ir.Value:
    found = _RMS_NORM.match(root.outputs[0], {})
    inputs, epsilon = (found["input"], found["gain"]), float(found["epsilon"])
    return _insert(root, "", "SimplifiedLayerNormalization", *inputs, epsilon=epsilon)


# ---- Rotation, of [batch, tokens, heads, head size]


def _heads(count: str) -> Pattern:
    return Node("Reshape", Anything("input"), Integers(0, 0, count, "head size"))


def _angles(name: str) -> Pattern:
    by_position = Node("Gather", Anything(name), Anything("positions"))
    by_axis = Node("Reshape", picked(name), Node("Shape", BY_AXIS))
    return _unsqueezed(Either(by_position, by_axis), 2)


def _rotation(heads: Pattern) -> Pattern:
    def joined(*sizes: str) -> Pattern:
        a, b, *rest = (
            Node("Split", heads, Integers(*sizes), output=i, axis=-1) for i in range(len(sizes))
        )
        cos, sin = _angles("cosines"), _angles("sines")
        first = Node("Sub", Node("Mul", a, cos), Node("Mul", b, sin))
        second = Node("Add", Node("Mul", b, cos), Node("Mul", a, sin))
        return Node("Concat", first, second, *rest, axis=-1)

    return Either(joined("pairs", "pairs"), joined("pairs", "pairs", "rest"))


def _positioned(root: ir.Node, value: ir.Value, heads: int, size: int) -> ir.Value:
    """Queries or keys, as [batch, tokens, heads * size]."""
    split = _heads("heads")
    found = Either(split, _rotation(split)).match(value, {"heads": heads, "head size": size})
    source: ir.Value = found["input"]
    if "pairs" not in found:
        return source
    require(2 * found["pairs"] + found.get("rest", 0) == size, "its rotated parts are not a head")
    inputs = (source, found.get("positions"), found["cosines"], found["sines"])
    settings = {"num_heads": heads, "rotary_embedding_dim": 2 * found["pairs"]}
    return _insert(root, _MICROSOFT, "RotaryEmbedding", *inputs, **settings)


# ---- Attention

# A token's rank counts the unmasked tokens up to it, so distances skip padding.
_MASK = Input("attention_mask")
_RANK = Node("CumSum", _MASK, Number(1))
_FIRST_NEW = Node("Neg", Node("Shape", Input("position_ids"), start=-1))
_NEW = Node("Slice", _RANK, _FIRST_NEW, Integers(2**63 - 1), Integers(1))
_DISTANCE = Node("Sub", _unsqueezed(_NEW, 1, 2, 4), _unsqueezed(_RANK, 1, 2, 3))
_UNMASKED = _unsqueezed(Node("Cast", _MASK, to=ir.DataType.BOOL), 1, 2, 3)
_CAUSAL = Node("And", Node("GreaterOrEqual", _DISTANCE, Number(0)), _UNMASKED)
_VISIBLE = Either(_CAUSAL, Node("And", _CAUSAL, Node("Less", _DISTANCE, Number("window"))))


def _cached(past: str, new: Pattern) -> Pattern:
    heads_first = Node("Transpose", new, perm=(0, 2, 1, 3))
    return _unsqueezed(Node("Concat", Anything(past), heads_first, axis=2), 2)


_SCALED = Node("Mul", Anything("queries"), Number("scale"))
_GROUPED = Node("Reshape", _SCALED, Integers(0, 0, "key heads", "group", "head size"))
_SCORES = Node(
    "MatMul",
    Node("Transpose", _GROUPED, perm=(0, 2, 3, 1, 4)),
    Node("Transpose", _cached("past keys", Anything("keys")), perm=(0, 1, 2, 4, 3)),
)
_CAPPED = Node("Mul", Node("Tanh", Node("Mul", _SCORES, Number("slope"))), Number("cap"))
_WEIGHTS = Node("Softmax", Node("Where", _VISIBLE, Either(_SCORES, _CAPPED), Number("filler")))
_MIXED = Node("MatMul", _WEIGHTS, _cached("past values", _heads("key heads")))
_ATTENTION = Node(
    "Reshape", Node("Transpose", _MIXED, perm=(0, 3, 1, 2, 4)), Integers(0, 0, "width")
)


def _attention(root: ir.Node) -> ir.Value:
    found = _ATTENTION.match(root.outputs[0], {})
    kv_heads, size = found["key heads"], found["head size"]
    heads = kv_heads * found["group"]
    require(found["width"] == heads * size, "it does more than join heads")
    require(found["filler"] <= _LOWEST_HALF, f"a masked score is {found['filler']}, and so counts")
    require(found.get("window", 1) > 0, "its window is empty")
    inputs = (
        _positioned(root, found["queries"], heads, size),
        _positioned(root, found["keys"], kv_heads, size),
        *(found[name] for name in ("input", "past keys", "past values")),
    )
    settings = {"num_heads": heads, "kv_num_heads": kv_heads, **_score_settings(found)}
    window = int(found.get("window", -1))
    return _insert(
        root, _MICROSOFT, "GroupQueryAttention", *inputs, local_window_size=window, **settings
    )


def _score_settings(found: Found) -> dict[str, float]:
    """The fused operator takes cap * tanh(scale * product / cap), and reads 0 as no setting."""
    scale = found["scale"] * found.get("slope", 1) * found.get("cap", 1)
    require(scale != 0, "its scores are multiplied by 0")
    return {"scale": float(scale), "softcap": float(found.get("cap", 0))}


# What tells that a spelling ends at a node, and the function that raises it or says why not.
_SPELLINGS: list[tuple[Pattern, Callable[[ir.Node], ir.Value]]] = [
    (
        reshaped(Node("Mul", Node("Sub", _ANY, _ANY), _ANY), _ANY),
        _quantized_rows,
    ),
    (Node("Mul", Node("Div", _ANY, Node("Sqrt", _ANY)), _ANY), _rms_norm),
    (
        Node(
            "Reshape",
            Node("Transpose", Node("MatMul", Node("Softmax", _ANY), _ANY), perm=(0, 3, 1, 2, 4)),
            _ANY,
        ),
        _attention,
    ),
]


def raised(node: ir.Node) -> ir.Value | None:
    """If a spelling ends at `node`, the result of fused nodes that are put just before it."""
    for sign, raise_ in _SPELLINGS:
        if sign.find(node.outputs[0]) is not None:
            value = raise_(node)
            fused = value.producer()
            assert fused is not None
            fused.metadata_props.update(node.metadata_props)
            return value
    return None


def _insert(
    root: ir.Node, domain: str, op_type: str, *inputs: ir.Value | None, **attributes: Any
) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, domain=domain, name=root.name)
    root.prepend(node)
    return node.outputs[0]
