"""Small checkpoints written by transformers, and parity with it in stock onnxruntime."""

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


def write_tiny(folder, family="llama", *, dtype="float32", shard_size="1GB", **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.normal_(0, 0.2)
            elif "norm" in name:
                parameter.uniform_(0.5, 1.5)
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


def transformers_logits(checkpoint, ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.from_numpy(ids), use_cache=False).logits.numpy()


def onnxruntime_logits(bundle, ids, chunks):
    """Feed `ids` in pieces of the lengths `chunks`, each on the cache that the last one left."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(bundle.graph(), options)
    inputs = {value.name: value.shape for value in session.get_inputs()}
    outputs = [value.name.replace("present", "past_key_values") for value in session.get_outputs()]
    batch = len(ids)
    cache = {
        name: np.zeros((batch, shape[1], 0, shape[3]), np.float32)
        for name, shape in inputs.items()
        if name.startswith("past_key_values")
    }
    logits, start = [], 0
    for end in np.cumsum(chunks):
        feed = {"input_ids": ids[:, start:end], "attention_mask": np.ones((batch, end), np.int64)}
        if "position_ids" in inputs:
            feed["position_ids"] = np.tile(np.arange(start, end), (batch, 1))
        cache = dict(zip(outputs, session.run(None, feed | cache), strict=True))
        logits.append(cache.pop("logits"))
        start = end
    return np.concatenate(logits, axis=1)


def distance(checkpoint, bundle, *, batch=1, chunks=(24, *[1] * CACHED_STEPS)):
    """The largest difference from transformers' logits, relative to the largest of those."""
    vocabulary = json.loads((bundle.path / "config.json").read_text())["vocab_size"]
    ids = np.random.default_rng(0).integers(vocabulary, size=(batch, sum(chunks)))
    expected = transformers_logits(checkpoint, ids)
    return np.abs(onnxruntime_logits(bundle, ids, chunks) - expected).max() / np.abs(expected).max()
