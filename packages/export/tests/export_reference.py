"""Small checkpoints written by transformers, and parity with it in stock onnxruntime."""

import copy
import json

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file

TOLERANCE = 1e-4
CACHED_STEPS = 16

# With the default initializer_range attention is so flat that position and mask errors hide.
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
# What a family's config needs beside TINY. Gemma's default heads are 256 wide.
FITTED = {
    "smollm3": {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "no_rope_layer_interval": 2,
    },
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "sliding_window_pattern": 2},
    "phi3": {"pad_token_id": 0, "eos_token_id": 2},
    "olmo2": {"eos_token_id": 2},
    "gpt2": {"bos_token_id": 2, "eos_token_id": 2},
}
DIALECTS = ("onnxruntime", "standard")

QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8}
BIASES = {"attention_bias": True, "mlp_bias": True}


def longrope(pairs, trained=32, **settings):
    """Phi-3's settings. By default, the cached steps after 24 tokens cross the trained length."""
    factors = {
        "short_factor": np.linspace(1, 1.5, pairs).tolist(),
        "long_factor": np.linspace(1.2, 6, pairs).tolist(),
    }
    return {
        "original_max_position_embeddings": trained,
        "rope_parameters": {"rope_type": "longrope"} | factors | settings,
    }


# Arguments of `write_tiny`: between them, every key that changes a family's maths. The first of
# each shows all that is typical of the family.
CASES = {
    "llama": [
        {},
        BIASES | {"num_key_value_heads": 4, "hidden_act": "gelu"},
        {"num_key_value_heads": 1, "rms_norm_eps": 0.1, "head_dim": 32},
        {"head_dim": 8},
        {"head_dim": 24},
        {"head_dim": 20},  # which GroupQueryAttention does not take
        {"max_position_embeddings": 131_072},  # its rotary tables are a formula
    ],
    "mistral": [
        {"sliding_window": 8},
        {"sliding_window": None},
        {"sliding_window": 2, "head_dim": 24},
    ],
    "qwen2": [
        {},
        QWEN_WINDOW | {"max_window_layers": 1},
        QWEN_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    ],
    "qwen3": [
        {"head_dim": 32},
        {"head_dim": 24, "attention_bias": True},
        QWEN_WINDOW | {"head_dim": 16, "max_window_layers": 0},
    ],
    "smollm3": [
        {},
        BIASES | QWEN_WINDOW | {"no_rope_layers": [0, 1], "tie_word_embeddings": False},
    ],
    "gemma": [{}, {"head_dim": 32, "attention_bias": True, "num_key_value_heads": 1}],
    "gemma2": [
        {"sliding_window": 8, "query_pre_attn_scalar": 24}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        {"attn_logit_softcapping": None, "final_logit_softcapping": None}
        | {"hidden_activation": "silu", "attention_bias": True},
    ],
    "gemma3_text": [
        {"sliding_window": 8, "query_pre_attn_scalar": 24},
        {"sliding_window": 8, "query_pre_attn_scalar": 8, "head_dim": 24}
        | {"layer_types": ["full_attention", "sliding_attention"], "final_logit_softcapping": 3.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0},
    ],
    "phi3": [
        {"sliding_window": 8},
        {"partial_rotary_factor": 0.5},
        longrope(8),
        longrope(6, trained=16, attention_factor=0.9) | {"partial_rotary_factor": 0.75},
        longrope(8) | {"max_position_embeddings": 131_072},
    ],
    "granite": [
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.125}
        | {"residual_multiplier": 0.4, "logits_scaling": 8.0},
        BIASES | {"tie_word_embeddings": True, "residual_multiplier": 0.4},
    ],
    "olmo2": [{}, {"attention_bias": True, "num_key_value_heads": 4}],
    "gpt2": [
        {},
        {"n_inner": 96, "activation_function": "gelu", "layer_norm_epsilon": 0.1}
        | {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
        {"scale_attn_weights": False, "activation_function": "silu"},
    ],
}


def write_tiny(folder, family="llama", *, dtype="float32", shard_size="1GB", **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **copy.deepcopy(TINY | FITTED.get(family, {}) | settings)
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.normal_(0, 0.2)
            elif "norm" in name or ".ln_" in name:
                parameter.uniform_(0.5, 1.5).sub_(int(family.startswith("gemma")))  # it adds 1
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def edit_config(folder, *removed, **settings):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    kept = {key: value for key, value in config.items() if key not in removed}
    path.write_text(json.dumps(kept | settings))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = load_file(path)
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def contents(folder):
    """The bytes of each file but the manifest, which names the source."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "modelkiln.json"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def load_transformers(checkpoint):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


def transformers_logits(checkpoint, ids, chunks=None):
    """From one call, or with `chunks` from a call for each, which differs only under LongRoPE."""
    import torch

    model, ids = load_transformers(checkpoint), torch.from_numpy(ids)
    with torch.no_grad():
        if chunks is None:
            return model(ids, use_cache=False).logits.numpy()
        logits, cache = [], None
        for chunk in ids.split(list(chunks), dim=1):
            result = model(chunk, cache=cache, use_cache=True)
            logits.append(result.logits)
            cache = result.cache
    return torch.cat(logits, dim=1).numpy()


def onnxruntime_logits(bundle, ids, chunks, *, mask=None, mode=None, first_position=0):
    """Feed `ids` in pieces of the lengths `chunks`, each on the cache that the last one left."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(bundle.graph(mode), options)
    inputs = {value.name: value.shape for value in session.get_inputs()}
    outputs = [value.name.replace("present", "past_key_values") for value in session.get_outputs()]
    mask = np.ones(ids.shape, np.int64) if mask is None else mask
    positions = first_position + np.maximum(mask.cumsum(axis=1) - 1, 0)
    cache = {
        name: np.zeros((len(ids), shape[1], 0, shape[3]), np.float32)
        for name, shape in inputs.items()
        if name.startswith("past_key_values")
    }
    logits, start = [], 0
    for end in np.cumsum(chunks):
        feed = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        if "position_ids" in inputs:
            feed["position_ids"] = positions[:, start:end]
        cache = dict(zip(outputs, session.run(None, feed | cache), strict=True))
        logits.append(cache.pop("logits"))
        start = end
    return np.concatenate(logits, axis=1)


def relative_error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


def distance(checkpoint, *bundles, batch=1, chunks=(24, *[1] * CACHED_STEPS)):
    """The largest difference from transformers' logits, relative to the largest of those."""
    text = (checkpoint / "config.json").read_text()
    size = (batch, sum(chunks))
    ids = np.random.default_rng(0).integers(json.loads(text)["vocab_size"], size=size)
    expected = transformers_logits(checkpoint, ids, chunks if "long_factor" in text else None)
    return np.max([relative_error(onnxruntime_logits(b, ids, chunks), expected) for b in bundles])
