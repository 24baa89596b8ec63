"""The whole graph of a decoder, and its three pieces: the embedding, the layers and the head."""

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.contract.onnx_weights import LAYER_KEY
from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.attention import (
    Attention,
    Cache,
    attention_for,
    fuses_attention,
    rotates_in_attention,
)
from modelkiln.export.graph.builder import FLOAT, INT64, Builder
from modelkiln.export.graph.layers import (
    activate,
    embedding,
    linear,
    linears,
    mark,
    project,
    scaled,
    soft_cap,
)
from modelkiln.export.graph.norms import add_and_norm, head_norm, norm
from modelkiln.export.tensors import Tensors

BATCH, TOKENS = "batch_size", "sequence_length"
PAST, TOTAL = "past_sequence_length", "total_sequence_length"
_HEAD = "lm_head"
_KINDS = ("key", "value")


def build_decoder(
    decoder: Decoder, tensors: Tensors, dialect: str, *, embeds: bool = False
) -> ir.Model:
    """Token ids, or with `embeds` their embeddings, and a cache in; logits and the cache out."""
    tensors.restore_prefix(decoder.prefix, _HEAD)
    graph = Builder("decoder", tensors, dialect)
    if embeds:
        x = graph.input("inputs_embeds", FLOAT, [BATCH, TOKENS, decoder.hidden_size])
    else:
        x = embed(graph, decoder, graph.input("input_ids", INT64, [BATCH, TOKENS]))
    mask = graph.input("attention_mask", INT64, [BATCH, TOTAL])
    position_ids = position_input(graph, decoder)

    def cache_shape(length: str) -> list[int | str]:
        return [BATCH, decoder.kv_heads, length, decoder.head_dim]

    def cache_input(layer: int, kind: str) -> ir.Value:
        return graph.input(f"past_key_values.{layer}.{kind}", FLOAT, cache_shape(PAST))

    past = [(cache_input(n, "key"), cache_input(n, "value")) for n in range(decoder.layers)]
    hidden, present = decoder_layers(graph, decoder, x, mask, position_ids, past)
    graph.output("logits", head(graph, decoder, hidden), [BATCH, TOKENS, decoder.vocab_size])
    for layer, cache in enumerate(present):
        for kind, value in zip(_KINDS, cache, strict=True):
            graph.output(f"present.{layer}.{kind}", value, cache_shape(TOTAL))
    return graph.finish()


def embed(graph: Builder, decoder: Decoder, ids: ir.Value) -> ir.Value:
    module = f"{decoder.prefix}.{decoder.modules.embedding}"
    x = embedding(graph, module, _table(graph, decoder, of_head=False), ids)
    return scaled(graph, module, x, decoder.embedding_scale)


def head(graph: Builder, decoder: Decoder, hidden: ir.Value) -> ir.Value:
    logits = project(graph, _HEAD, hidden, _table(graph, decoder, of_head=True))
    logits = scaled(graph, _HEAD, logits, decoder.logit_scale)
    return soft_cap(graph, _HEAD, logits, decoder.logit_cap)


def decoder_layers(
    graph: Builder,
    decoder: Decoder,
    embeddings: ir.Value,
    mask: ir.Value,
    position_ids: ir.Value | None,
    past: Sequence[Cache],
) -> tuple[ir.Value, list[Cache]]:
    """The hidden states after the final norm, and each layer's grown cache."""
    names, size, residual = decoder.modules, decoder.hidden_size, embeddings
    attention = attention_for(graph, decoder, mask, position_ids)
    if names.learned_positions:
        assert position_ids is not None
        module = f"{decoder.prefix}.{names.learned_positions}"
        table = graph.weight(f"{module}.weight", decoder.positions, size)
        residual = graph.op("Add", module, residual, embedding(graph, module, table, position_ids))

    def normed(x: ir.Value, module: str | None) -> ir.Value:
        return norm(graph, module, x, size, decoder) if module else x

    def added(scope: str, update: ir.Value, next_norm: str | None) -> tuple[ir.Value, ir.Value]:
        """The next block's input and the new residual. The sum is fused into a following norm."""
        update = scaled(graph, scope, update, decoder.update_scale)
        if next_norm:
            return add_and_norm(graph, next_norm, residual, update, decoder)
        total = graph.op("Add", scope, residual, update)
        return total, total

    layers = [f"{decoder.prefix}.{names.layers}.{layer}" for layer in range(decoder.layers)]
    first_norm, *later_norms = [_under(name, names.before_attention) for name in layers]
    later_norms.append(f"{decoder.prefix}.{names.final_norm}")
    x, present = normed(residual, first_norm), []
    for layer, name in enumerate(layers):
        module = f"{name}.{names.attention}"
        x, cache = _attention(graph, module, x, decoder, attention, layer, past[layer])
        present.append(cache)
        x = normed(x, _under(name, names.after_attention))
        x, residual = added(name, x, _under(name, names.before_mlp))
        x = normed(mlp(graph, f"{name}.mlp", x, decoder), _under(name, names.after_mlp))
        x, residual = added(name, x, later_norms[layer])
        mark(residual, LAYER_KEY, name)
    return x, present


def _attention(
    graph: Builder,
    module: str,
    x: ir.Value,
    decoder: Decoder,
    attention: Attention,
    layer: int,
    past: Cache,
) -> tuple[ir.Value, Cache]:
    names, hidden, transposed = decoder.modules, decoder.hidden_size, decoder.transposed
    counts = (decoder.heads, decoder.kv_heads, decoder.kv_heads)
    widths = [count * decoder.head_dim for count in counts]
    modules = [f"{module}.{name}" for name in names.qkv]
    qkv = linears(graph, modules, x, hidden, widths, decoder.qkv_bias, transposed=transposed)
    for index, name in enumerate((f"{module}.q_norm", f"{module}.k_norm")):
        if decoder.qk_norm == "head":
            qkv[index] = head_norm(graph, name, qkv[index], counts[index], decoder)
        elif decoder.qk_norm == "whole":
            qkv[index] = norm(graph, name, qkv[index], widths[index], decoder)
    y, cache = attention.attend(module, layer, qkv, past)
    output = f"{module}.{names.attention_output}"
    y = linear(graph, output, y, widths[0], hidden, decoder.output_bias, transposed=transposed)
    return y, cache


def mlp(graph: Builder, module: str, x: ir.Value, decoder: Decoder) -> ir.Value:
    hidden, inner, bias = decoder.hidden_size, decoder.mlp_size, decoder.mlp_bias
    names, transposed = decoder.modules, decoder.transposed
    modules = [f"{module}.{name}" for name in names.mlp_inputs]
    widths = [inner, inner] if decoder.gated else [inner]
    gate, *up = linears(graph, modules, x, hidden, widths, bias, transposed=transposed)
    y = activate(graph, f"{module}.act_fn", gate, decoder.activation)
    if up:
        y = graph.op("Mul", module, y, *up)
    output = f"{module}.{names.mlp_output}"
    return linear(graph, output, y, inner, hidden, bias, transposed=transposed)


def position_input(graph: Builder, decoder: Decoder) -> ir.Value | None:
    """The input `position_ids`, unless nothing would read it."""
    ropes = [rope for rope in decoder.ropes if rope]
    inside = fuses_attention(graph, decoder) and all(
        rotates_in_attention(rope, decoder) for rope in ropes
    )
    if inside and not decoder.modules.learned_positions:
        return None
    axes = [3] if any(rope.axes for rope in ropes) else []
    return graph.input("position_ids", INT64, [*axes, BATCH, TOKENS])


def _table(graph: Builder, decoder: Decoder, *, of_head: bool) -> ir.Value:
    names = f"{decoder.prefix}.{decoder.modules.embedding}.weight", f"{_HEAD}.weight"
    if decoder.tied:
        names = graph.tensors.tie(*names)
    return graph.weight(names[of_head], decoder.vocab_size, decoder.hidden_size)


def _under(layer: str, module: str | None) -> str | None:
    return module and f"{layer}.{module}"
