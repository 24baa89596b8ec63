"""Causal grouped-query attention over a KV cache: one class for each dialect."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.builder import INT32, MICROSOFT, Builder
from modelkiln.export.graph.layers import soft_cap
from modelkiln.export.graph.rotary import Rotary
from modelkiln.export.rope import Rope

Cache = tuple[ir.Value, ir.Value]  # keys and values, [batch, KV heads, positions, head size]

_FUSED_HEAD_MULTIPLE = 8
# GroupQueryAttention rotates by itself only heads whose size is a multiple of this.
_FUSED_ROTARY_MULTIPLE = 16
_NO_WINDOW = -1
# The lowest fp16. It replaces a score, where adding it could overflow, so no row gives NaN.
_HIDDEN_SCORE = -65504.0
_END = (1 << 63) - 1


class Attention(ABC):
    """Writes each layer's attention, and what the layers share."""

    def __init__(
        self, graph: Builder, decoder: Decoder, mask: ir.Value, position_ids: ir.Value | None
    ) -> None:
        self._graph, self._decoder = graph, decoder
        self._mask, self._position_ids = mask, position_ids
        self._rotaries = {
            rope: Rotary(graph, rope, decoder.positions, position_ids)
            for rope in decoder.ropes
            if rope
        }

    @abstractmethod
    def attend(
        self, scope: str, layer: int, qkv: Sequence[ir.Value], past: Cache
    ) -> tuple[ir.Value, Cache]:
        """The result and the grown cache. The others are [batch, tokens, heads * head size]."""


class FusedAttention(Attention):
    def attend(
        self, scope: str, layer: int, qkv: Sequence[ir.Value], past: Cache
    ) -> tuple[ir.Value, Cache]:
        decoder, (q, k, v) = self._decoder, qkv
        rope = decoder.ropes[layer]
        tables: Sequence[ir.Value] = ()
        if rope and rotates_in_attention(rope, decoder):
            tables = self._rotaries[rope].tables
        elif rope:
            q = self._rotaries[rope].rotate_fused(f"{scope}.q_rotary", q, decoder.heads)
            k = self._rotaries[rope].rotate_fused(f"{scope}.k_rotary", k, decoder.kv_heads)
        y, keys, values = self._graph.node(
            "GroupQueryAttention",
            scope,
            *(q, k, v, *past, *self._lengths, *tables),
            outputs=("output", "key", "value"),
            domain=MICROSOFT,
            num_heads=decoder.heads,
            kv_num_heads=decoder.kv_heads,
            scale=decoder.score_scales[layer],
            local_window_size=_window(decoder, layer) or _NO_WINDOW,
            do_rotary=int(bool(tables)),
            rotary_interleaved=0,
            softcap=decoder.score_cap,
        ).outputs
        return y, (keys, values)

    @cached_property
    def _lengths(self) -> tuple[ir.Value, ir.Value]:
        """int32: the index of each sequence's last token [batch], and the width of the mask."""
        graph, mask, one = self._graph, self._mask, self._graph.constant(1)
        count = graph.op("ReduceSum", "seqlens_k", mask, graph.constant([1]), keepdims=0)
        last = graph.op("Sub", "seqlens_k", count, one)
        width = graph.op("Gather", "total_length", graph.op("Shape", "total_length", mask), one)
        return (
            graph.op("Cast", "seqlens_k", last, to=int(INT32)),
            graph.op("Cast", "total_length", width, to=int(INT32)),
        )


class StandardAttention(Attention):
    def attend(
        self, scope: str, layer: int, qkv: Sequence[ir.Value], past: Cache
    ) -> tuple[ir.Value, Cache]:
        graph, decoder = self._graph, self._decoder
        heads, kv_heads, size = decoder.heads, decoder.kv_heads, decoder.head_dim
        q, k, v = (
            graph.reshape(scope, x, 0, 0, count, size)
            for x, count in zip(qkv, (heads, kv_heads, kv_heads), strict=True)
        )
        if rope := decoder.ropes[layer]:
            q = self._rotaries[rope].rotate(f"{scope}.q_rotary", q, size)
            k = self._rotaries[rope].rotate(f"{scope}.k_rotary", k, size)

        def transposed(x: ir.Value, *order: int) -> ir.Value:
            return graph.op("Transpose", scope, x, perm=order)

        keys = graph.op("Concat", scope, past[0], transposed(k, 0, 2, 1, 3), axis=2)
        values = graph.op("Concat", scope, past[1], transposed(v, 0, 2, 1, 3), axis=2)
        # The queries of one KV head get an axis of their own, so that the cache is not repeated.
        # They are scaled before the product, which could otherwise overflow fp16.
        q = graph.op("Mul", scope, q, graph.scalar(decoder.score_scales[layer]))
        q = transposed(
            graph.reshape(scope, q, 0, 0, kv_heads, heads // kv_heads, size), 0, 2, 3, 1, 4
        )
        scores = graph.op(
            "MatMul", scope, q, transposed(graph.unsqueeze(scope, keys, 2), 0, 1, 2, 4, 3)
        )
        scores = soft_cap(graph, scope, scores, decoder.score_cap)
        visible = self._visible(_window(decoder, layer))
        scores = graph.op("Where", scope, visible, scores, graph.scalar(_HIDDEN_SCORE))
        shares = graph.op("Softmax", scope, scores, axis=-1)
        y = graph.op("MatMul", scope, shares, graph.unsqueeze(scope, values, 2))
        y = graph.reshape(scope, transposed(y, 0, 3, 1, 2, 4), 0, 0, heads * size)
        return y, (keys, values)

    def _visible(self, window: int | None) -> ir.Value:
        """bool [batch, 1, 1, tokens, positions]."""
        graph, scope = self._graph, "mask/window"
        if window is None:
            return self._causal

        def within() -> ir.Value:
            near = graph.op("Less", scope, self._distances, graph.constant(window))
            return graph.op("And", scope, self._causal, near)

        return graph.once(f"{scope}/{window}", within)

    @cached_property
    def _causal(self) -> ir.Value:
        graph, scope = self._graph, "mask/causal"
        earlier = graph.op("GreaterOrEqual", scope, self._distances, graph.constant(0))
        real = graph.op("Cast", scope, self._mask, to=int(ir.DataType.BOOL))
        return graph.op("And", scope, earlier, graph.unsqueeze(scope, real, 1, 2, 3))

    @cached_property
    def _distances(self) -> ir.Value:
        """From each new token back to each position. Padding, wherever it is, does not count."""
        graph, scope = self._graph, "mask/distances"
        assert self._position_ids is not None
        ranks = graph.op("CumSum", scope, self._mask, graph.constant(1))
        start = graph.op("Neg", scope, graph.op("Shape", scope, self._position_ids, start=-1))
        new = graph.op("Slice", scope, ranks, start, graph.constant([_END]), graph.constant([1]))
        return graph.op(
            "Sub",
            scope,
            graph.unsqueeze(scope, new, 1, 2, 4),
            graph.unsqueeze(scope, ranks, 1, 2, 3),
        )


def attention_for(
    graph: Builder, decoder: Decoder, mask: ir.Value, position_ids: ir.Value | None
) -> Attention:
    kind = FusedAttention if fuses_attention(graph, decoder) else StandardAttention
    return kind(graph, decoder, mask, position_ids)


def fuses_attention(graph: Builder, decoder: Decoder) -> bool:
    """Heads that GroupQueryAttention does not take are spelled out, in either dialect."""
    return graph.fused and decoder.head_dim % _FUSED_HEAD_MULTIPLE == 0


def rotates_in_attention(rope: Rope, decoder: Decoder) -> bool:
    """Whether GroupQueryAttention can do the rotation, which then needs no position ids."""
    whole = 2 * rope.pairs == decoder.head_dim and decoder.head_dim % _FUSED_ROTARY_MULTIPLE == 0
    return whole and not rope.axes and not rope.long_from


def _window(decoder: Decoder, layer: int) -> int | None:
    """A window that no sequence can fill is none."""
    window = decoder.windows[layer]
    return window if window and window < decoder.positions else None
