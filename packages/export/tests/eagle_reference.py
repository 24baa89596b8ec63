"""Random EAGLE-3 checkpoints, and a plain reading of that format in torch."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

DRAFT = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "vocab_size": 24,
    "draft_vocab_size": 18,
}


def write_draft(folder, **settings):
    config, random = DRAFT | settings, np.random.default_rng(0)
    hidden, mlp, size = (
        config[k] for k in ("hidden_size", "intermediate_size", "draft_vocab_size")
    )
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    inner, shared = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {
        "fc": (hidden, 3 * config.get("target_hidden_size", hidden)),
        "norm": (hidden,),
        "lm_head": (size, hidden),
        "midlayer.hidden_norm": (hidden,),
        "midlayer.input_layernorm": (hidden,),
        "midlayer.post_attention_layernorm": (hidden,),
        "midlayer.self_attn.q_proj": (inner, 2 * hidden),
        "midlayer.self_attn.k_proj": (shared, 2 * hidden),
        "midlayer.self_attn.v_proj": (shared, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, inner),
        "midlayer.mlp.gate_proj": (mlp, hidden),
        "midlayer.mlp.up_proj": (mlp, hidden),
        "midlayer.mlp.down_proj": (hidden, mlp),
    }
    tensors = {
        f"{name}.weight": np.float32(
            random.normal(0, 0.15, shape) if shape[1:] else random.uniform(0.5, 1.5, shape)
        )
        for name, shape in shapes.items()
    }
    tensors["fc.weight"] /= 8  # or the base's states drown what attention adds
    tensors["lm_head.weight"] *= 2
    kept = np.sort(random.choice(config["vocab_size"], size, replace=False))
    tensors["d2t"] = kept - np.arange(size)
    tensors["t2d"] = np.isin(np.arange(config["vocab_size"]), kept)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Reference:
    """No cache: every call reads the whole sequence."""

    def __init__(self, folder):
        import torch

        self.config = json.loads((folder / "config.json").read_text())
        found = load_file(folder / "model.safetensors")
        self.token_ids = (found["d2t"] + np.arange(len(found["d2t"]))).tolist()
        self.weights = {
            name.removesuffix(".weight").rpartition(".")[2]: torch.tensor(value).double()
            for name, value in found.items()
        }

    def combine(self, taps):
        return taps.double() @ self.weights["fc"].T

    def run(self, embeddings, states):
        """The logits and the state to pass on, for each line."""
        import torch

        w, config, count = self.weights, self.config, len(states)
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

        def norm(x, name):
            return w[name] * x / (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).sqrt()

        def rotated(x):
            pairs = x.shape[-1] // 2
            rates = config["rope_theta"] ** (-torch.arange(pairs).double() / pairs)
            turns = torch.exp(1j * torch.arange(count)[:, None, None] * rates)
            turned = torch.complex(x[..., :pairs], x[..., pairs:]) * turns
            return torch.cat([turned.real, turned.imag], -1)

        normed = norm(states, "hidden_norm")
        x = torch.cat([norm(embeddings.double(), "input_layernorm"), normed], -1)
        q = rotated((x @ w["q_proj"].T).view(count, heads, -1))
        k = rotated((x @ w["k_proj"].T).view(count, kv_heads, -1))
        v = (x @ w["v_proj"].T).view(count, kv_heads, -1)
        k, v = (each.repeat_interleave(heads // kv_heads, 1) for each in (k, v))
        back = torch.arange(count)[:, None] - torch.arange(count)
        hidden = (back < 0) | (back >= config.get("sliding_window", count))
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)
        states = normed if config.get("norm_before_residual") else states
        states = states + mixed.flatten(1) @ w["o_proj"].T
        x = norm(states, "post_attention_layernorm")
        gated = torch.nn.functional.silu(x @ w["gate_proj"].T) * (x @ w["up_proj"].T)
        states = states + gated @ w["down_proj"].T
        return norm(states, "norm") @ w["lm_head"].T, states

    def along(self, taps, embeddings):
        """The logits at each line. Those past the base's `taps` bring the draft's own state."""
        import torch

        states = self.combine(taps)
        while True:
            logits, passed = self.run(embeddings[: len(states)], states)
            if len(states) == len(embeddings):
                return logits
            states = torch.cat([states, passed[-1:]])
