"""Rules for attention and rotary positions."""

import onnx_ir as ir

from modelkiln.contract.onnx_weights import input_at
from modelkiln.engine.lowering.operands import attributes, only_inputs, require
from modelkiln.engine.lowering.positions import Rotation, at_positions, in_sequence
from modelkiln.engine.lowering.program import Step, Value
from modelkiln.engine.lowering.splitting import cut
from modelkiln.engine.lowering.translator import Translator
from modelkiln.engine.plan import Op
from modelkiln.engine.runners.abi import MAX_HEAD_SIZE


def grouped_attention(state: Translator, node: ir.Node) -> None:
    """The cache and the sequence lengths are the engine's to keep, so their inputs are not read."""
    free = {"num_heads": 0, "kv_num_heads": 0, "scale": 0.0, "local_window_size": -1}
    free |= {"do_rotary": 0, "rotary_interleaved": 0, "softcap": 0.0, "sliding_window_cache": 0}
    settings = attributes(node, free, {"smooth_softmax": -1, "qk_output": 0})
    only_inputs(node, 9)
    heads, kv_heads = settings["num_heads"], settings["kv_num_heads"]
    queries, window = state.value(node, 0), settings["local_window_size"]
    packed = input_at(node, 1) is None and input_at(node, 2) is None
    size = _head_size(queries, heads + 2 * kv_heads * packed)
    require(min(heads, kv_heads) > 0 and heads % kv_heads == 0, "its heads do not group evenly")
    require(window != 0, "its window is empty")
    require(settings["softcap"] >= 0, "its soft cap is negative")
    if packed:
        queries, keys, values = cut(state, node, [n * size for n in (heads, kv_heads, kv_heads)])
    else:
        keys, values = (state.value(node, index, kv_heads * size) for index in (1, 2))
    for index in (3, 4):
        past = input_at(node, index)
        require(past is None or past.is_graph_input(), "its cache is computed in the graph")
    if settings["do_rotary"]:
        queries, keys = (
            _rotate(state, in_sequence(node, 7), value, size, settings["rotary_interleaved"])
            for value in (queries, keys)
        )
    scale, cap = settings["scale"] or size**-0.5, settings["softcap"]
    window = window if 0 < window < 2**31 else 0  # no sequence is that long
    op = Op("attention", head_size=size, window=window, scale=scale / (cap or 1), cap=cap)
    state.bind(node, state.emit(Step(op, a=queries, b=keys, c=values), queries.width))


def rotary(state: Translator, node: ir.Node) -> None:
    free = {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0}
    settings = attributes(node, free, {"scale": 1.0, "is_packed_batching": 0})
    rotation = at_positions(node)
    value, rotated = state.value(node, 0), 2 * rotation.cos.pairs
    size = _head_size(value, settings["num_heads"] or value.width // rotated)
    require((settings["rotary_embedding_dim"] or size) == rotated, "its tables have another width")
    state.bind(node, _rotate(state, rotation, value, size, settings["interleaved"]))


def _head_size(value: Value, heads: int) -> int:
    require(heads > 0 and value.width % heads == 0, f"{heads} heads do not divide its input")
    size = value.width // heads
    require(size <= MAX_HEAD_SIZE, f"its heads have size {size}, over the limit of {MAX_HEAD_SIZE}")
    return size


def _rotate(
    state: Translator, rotation: Rotation, value: Value, size: int, interleaved: int
) -> Value:
    require(2 * rotation.cos.pairs <= size, "its rotary tables are wider than a head")
    state.read_positions(rotation.long_rope_after)
    op = Op("rotary", head_size=size, interleaved=bool(interleaved), axis_ends=rotation.axis_ends)
    return state.emit(Step(op, a=value, tables=(rotation.cos, rotation.sin)), value.width)
