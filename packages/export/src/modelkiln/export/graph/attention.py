"""Rotary grouped-query attention over a KV cache, in onnxruntime's fused operators."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.builder import FLOAT, INT32, INT64, MICROSOFT, Builder
from modelkiln.export.graph.layers import head_norm, linear

BATCH, TOKENS = "batch_size", "sequence_length"
PAST, TOTAL = "past_sequence_length", "total_sequence_length"

# GroupQueryAttention rotates by itself only heads whose size is a multiple of this.
_FUSED_ROTARY_MULTIPLE = 16
_NO_WINDOW = -1


@dataclass(frozen=True)
class Positions:
    """What every layer's attention knows about where the tokens are."""

    last: ir.Value  # int32 [batch]: the index of each sequence's last token
    total: ir.Value  # int32 scalar: the width of the mask
    cos: ir.Value
    sin: ir.Value
    ids: ir.Value | None  # only where rotation is a node of its own


def position_inputs(graph: Builder, decoder: Decoder) -> Positions:
    mask = graph.input("attention_mask", INT64, [BATCH, TOTAL])
    fused = decoder.head_dim % _FUSED_ROTARY_MULTIPLE == 0
    ids = None if fused else graph.input("position_ids", INT64, [BATCH, TOKENS])
    one, axes = graph.integers("mask/one", 1), graph.integers("mask/axes", [1])
    count = graph.op("ReduceSum", "seqlens_k", mask, axes, keepdims=0)
    last = graph.op("Sub", "seqlens_k", count, one)
    width = graph.op("Gather", TOTAL, graph.op("Shape", TOTAL, mask), one)
    return Positions(
        last=graph.op("Cast", "seqlens_k", last, to=int(INT32)),
        total=graph.op("Cast", TOTAL, width, to=int(INT32)),
        cos=graph.initializer(_rotary_table("cos_cache", np.cos, decoder)),
        sin=graph.initializer(_rotary_table("sin_cache", np.sin, decoder)),
        ids=ids,
    )


def attention(
    graph: Builder, module: str, x: ir.Value, layer: int, positions: Positions, decoder: Decoder
) -> tuple[ir.Value, dict[str, ir.Value]]:
    """The layer's result, and its grown caches under their names as outputs."""
    hidden, size = decoder.hidden_size, decoder.head_dim

    def projected(name: str, heads: int) -> ir.Value:
        return linear(graph, f"{module}.{name}_proj", x, hidden, heads * size, decoder.qkv_bias)

    def positioned(name: str, heads: int) -> ir.Value:
        y = projected(name, heads)
        if decoder.qk_norm:
            y = head_norm(graph, f"{module}.{name}_norm", y, heads, decoder)
        return _rotate(graph, f"{module}.{name}_rotary", y, heads, size, positions)

    cache_shape: list[int | str] = [BATCH, decoder.kv_heads, PAST, size]
    fused = positions.ids is None
    y, key, value = graph.node(
        "GroupQueryAttention",
        module,
        positioned("q", decoder.heads),
        positioned("k", decoder.kv_heads),
        projected("v", decoder.kv_heads),
        graph.input(f"past_key_values.{layer}.key", FLOAT, cache_shape),
        graph.input(f"past_key_values.{layer}.value", FLOAT, cache_shape),
        positions.last,
        positions.total,
        *((positions.cos, positions.sin) if fused else ()),
        outputs=("output", "key", "value"),
        domain=MICROSOFT,
        num_heads=decoder.heads,
        kv_num_heads=decoder.kv_heads,
        scale=size**-0.5,
        local_window_size=decoder.windows[layer] or _NO_WINDOW,
        do_rotary=int(fused),
        rotary_interleaved=0,
    ).outputs
    y = linear(graph, f"{module}.o_proj", y, decoder.heads * size, hidden, decoder.output_bias)
    return y, {f"present.{layer}.key": key, f"present.{layer}.value": value}


def _rotate(
    graph: Builder, scope: str, x: ir.Value, heads: int, size: int, positions: Positions
) -> ir.Value:
    if positions.ids is None:
        return x
    inputs = (x, positions.ids, positions.cos, positions.sin)
    return graph.op(
        "RotaryEmbedding",
        scope,
        *inputs,
        domain=MICROSOFT,
        interleaved=0,
        num_heads=heads,
        rotary_embedding_dim=size,
    )


def _rotary_table(name: str, function: np.ufunc, decoder: Decoder) -> ir.LazyTensor:
    """fp32 [positions, pairs], computed when it is saved."""
    rope, pairs = decoder.rope, len(decoder.rope.rates)

    def compute() -> ir.TensorProtocol:
        # Each step rounds to fp32 where transformers' does: at position 100,000 the last bit of a
        # frequency is worth a hundredth of a radian.
        exponents = np.arange(pairs, dtype=np.float32) / np.float32(pairs)
        periods = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = (1 / periods * np.array(rope.rates)).astype(np.float32)
        table = np.outer(np.arange(decoder.positions, dtype=np.float32), frequencies)
        function(table, out=table)
        table *= np.float32(rope.amplitude)
        return ir.Tensor(table, name=name)

    return ir.LazyTensor(compute, FLOAT, ir.Shape([decoder.positions, pairs]), name=name)
