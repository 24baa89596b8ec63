"""The whole graph of a decoder: token ids and a cache in, logits and the grown cache out."""

import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.attention import BATCH, TOKENS, TOTAL, attention, position_inputs
from modelkiln.export.graph.builder import INT64, Builder
from modelkiln.export.graph.layers import add_and_norm, embedding, gated_mlp, project, rms_norm
from modelkiln.export.tensors import Tensors

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


def build_decoder(decoder: Decoder, tensors: Tensors, dialect: str) -> ir.Model:
    graph = Builder("decoder", tensors)
    table_shape = (decoder.vocab_size, decoder.hidden_size)
    table, head = _table_names(decoder, tensors)
    ids = graph.input("input_ids", INT64, [BATCH, TOKENS])
    positions = position_inputs(graph, decoder)
    residual = embedding(graph, _EMBEDDING, graph.weight(table, *table_shape), ids)

    # Each residual addition is fused into the norm that follows it.
    layers = [f"model.layers.{layer}" for layer in range(len(decoder.windows))]
    first_norm, *later_norms = [*(f"{name}.input_layernorm" for name in layers), "model.norm"]
    x = rms_norm(graph, first_norm, residual, decoder.hidden_size, decoder.norm_epsilon)
    caches: dict[str, ir.Value] = {}
    for layer, name in enumerate(layers):
        x, grown = attention(graph, f"{name}.self_attn", x, layer, positions, decoder)
        caches |= grown
        x, residual = add_and_norm(graph, f"{name}.post_attention_layernorm", residual, x, decoder)
        x = gated_mlp(graph, f"{name}.mlp", x, decoder)
        x, residual = add_and_norm(graph, later_norms[layer], residual, x, decoder)

    logits = project(graph, _HEAD, x, graph.weight(head, *table_shape))
    graph.output("logits", logits, [BATCH, TOKENS, decoder.vocab_size])
    for name, cache in caches.items():
        graph.output(name, cache, [BATCH, decoder.kv_heads, TOTAL, decoder.head_dim])
    return graph.finish()


def _table_names(decoder: Decoder, tensors: Tensors) -> tuple[str, str]:
    """The tensors of the embedding and of the head. A tied table may be under either or both."""
    table, head = f"{_EMBEDDING}.weight", f"{_HEAD}.weight"
    if not decoder.tied:
        return table, head
    if head not in tensors:
        return table, table
    if table not in tensors:
        return head, head
    if tensors.drop_if_copy(head, table):
        return table, table
    progress.note(
        f"tie_word_embeddings is set, but {head} differs from {table}. "
        "Both are kept, as in transformers."
    )
    return table, head
