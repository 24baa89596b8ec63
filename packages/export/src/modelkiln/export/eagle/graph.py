"""A draft's graph and its bundle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import Bundle, DamagedFileError, UnsupportedError, progress
from modelkiln.contract.bundle import UNQUANTIZED, graph_name
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.onnx_files import save_model, weight_bytes
from modelkiln.contract.textfiles import read_json
from modelkiln.export.checkpoint import Checkpoint
from modelkiln.export.companions import copy_companions
from modelkiln.export.derived import keep_derived
from modelkiln.export.eagle.description import Draft, layer_settings
from modelkiln.export.graph.attention import (
    attention_for,
)
from modelkiln.export.graph.builder import FLOAT, INT64, Builder
from modelkiln.export.graph.decoder import BATCH, PAST, TOKENS, TOTAL, mlp, position_input
from modelkiln.export.graph.layers import linear
from modelkiln.export.graph.norms import add_and_norm, norm
from modelkiln.export.layout import CONFIG
from modelkiln.export.tensors import Tensors


def write_draft(
    checkpoint: Checkpoint,
    draft: Draft,
    folder: Path,
    earlier: Bundle,
    dialect: str,
    layers: Sequence[int] | None,
) -> None:
    """`layers` take the place of those in the checkpoint's config."""
    tensors = Tensors(checkpoint.folder)
    if "lm_head.weight" not in tensors:
        raise UnsupportedError(
            f"{checkpoint.folder} has no lm_head.weight. A draft that borrows its base's head is "
            "not supported; add the base's tensor to the checkpoint."
        )
    model = _build(draft, tensors, dialect)
    tensors.ignore("t2d")  # d2t says the same
    if tensors.ignore("embed_tokens.weight"):
        progress.note("The draft's embed_tokens is left out: an engine uses its base's.")
    tensors.refuse_unused()
    config = read_json(checkpoint.folder / CONFIG)
    config["eagle_config"] = {}
    config |= {"vocab_size": draft.layer.vocab_size, "draft_vocab_size": draft.vocab_size}
    if chosen := layers or draft.base_layers:
        config |= layer_settings(list(chosen))
    copy_companions(checkpoint.folder, folder, config, takes_text=False)
    with progress.stage("Exporting the draft to ONNX", weight_bytes(model)) as advance:
        save_model(model, folder / graph_name(UNQUANTIZED), advance)
        options = keep_derived(earlier, folder) | {"dialect": dialect, "layout": "hub"}
        Manifest.write(folder, "bundle", source=checkpoint.identity, options=options)


def _build(draft: Draft, tensors: Tensors, dialect: str) -> ir.Model:
    """A row brings the base's states or the draft's own, and zeros for the other."""
    graph, decoder = Builder("draft", tensors, dialect), draft.layer
    size, tapped = decoder.hidden_size, 3 * draft.base_hidden_size
    name = "layers.0" if "layers.0.hidden_norm.weight" in tensors else "midlayer"
    embeddings = graph.input("inputs_embeds", FLOAT, [BATCH, TOKENS, size])
    from_base = graph.input("hidden_states_input", FLOAT, [BATCH, TOKENS, tapped])
    from_draft = graph.input("hidden_states_from_draft", FLOAT, [BATCH, TOKENS, size])
    mask = graph.input("attention_mask", INT64, [BATCH, TOTAL])
    attention = attention_for(graph, decoder, mask, position_input(graph, decoder))
    keys, values = (
        graph.input(
            f"past_key_values.0.{part}", FLOAT, [BATCH, decoder.kv_heads, PAST, decoder.head_dim]
        )
        for part in ("key", "value")
    )

    state = graph.op("Add", "fc", linear(graph, "fc", from_base, tapped, size, False), from_draft)
    token = norm(graph, f"{name}.input_layernorm", embeddings, size, decoder)
    normed = norm(graph, f"{name}.hidden_norm", state, size, decoder)
    both, module = graph.op("Concat", name, token, normed, axis=-1), f"{name}.self_attn"
    inner, shared = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    qkv = [
        linear(graph, f"{module}.{part}_proj", both, 2 * size, width, decoder.qkv_bias)
        for part, width in zip("qkv", (inner, shared, shared), strict=True)
    ]
    x, present = attention.attend(module, 0, qkv, (keys, values))
    x = linear(graph, f"{module}.o_proj", x, inner, size, decoder.output_bias)
    residual = normed if draft.normed_residual else state
    x, residual = add_and_norm(graph, f"{name}.post_attention_layernorm", residual, x, decoder)
    x, state = add_and_norm(graph, "norm", residual, mlp(graph, f"{name}.mlp", x, decoder), decoder)

    logits = linear(graph, "lm_head", x, size, draft.vocab_size, False)
    graph.output("logits", logits, [BATCH, TOKENS, draft.vocab_size])
    graph.output("hidden_states", state, [BATCH, TOKENS, size])
    offsets = graph.initializer(ir.Tensor(_offsets(draft, tensors), name="d2t/offsets"))
    graph.output("d2t", graph.op("Identity", "d2t", offsets), [draft.vocab_size], INT64)
    for part, cache in zip(("key", "value"), present, strict=True):
        graph.output(f"present.0.{part}", cache, [BATCH, decoder.kv_heads, TOTAL, decoder.head_dim])
    return graph.finish()


def _offsets(draft: Draft, tensors: Tensors) -> npt.NDArray[np.int64]:
    size, whole = draft.vocab_size, draft.layer.vocab_size
    if size == whole and "d2t" not in tensors:
        return np.zeros(size, np.int64)
    offsets = tensors.integers("d2t", size)
    targets = offsets + np.arange(size)
    if targets.min() < 0 or targets.max() >= whole or len(np.unique(targets)) < size:
        raise DamagedFileError(
            f"d2t must hold offsets, so that id + d2t[id] are distinct tokens from 0 to "
            f"{whole - 1:,}. They run from {targets.min():,} to {targets.max():,}, and "
            f"{len(np.unique(targets)):,} of {size:,} are distinct. Check the draft's checkpoint."
        )
    return offsets
