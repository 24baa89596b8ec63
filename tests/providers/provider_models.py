"""Small models that need no torch, and their answers in NumPy."""

import json

import ml_dtypes
import numpy as np
import onnx
import tokenizers
from safetensors.numpy import save_file

LAYERS, WIDTH, HEADS, KV_HEADS, SIZE, INNER, VOCABULARY = 2, 64, 4, 2, 16, 128, 512
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 16_384,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
_LAYER = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_HEADS * SIZE, WIDTH),
    "self_attn.v_proj": (KV_HEADS * SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}


def ids(count):
    return np.random.default_rng(count).integers(VOCABULARY, size=count).tolist()


class Llama:
    """Stored in bfloat16, as published ones are. Its tokens are the words w0, w1 and so on."""

    def __init__(self, seed=0):
        shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))
        shapes["model.norm"] = (WIDTH,)
        for layer in range(LAYERS):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _LAYER.items()}
        random = np.random.default_rng(seed)
        self._stored = {
            name: random.normal(0 if shape[1:] else 1, 0.2, shape).astype(ml_dtypes.bfloat16)
            for name, shape in shapes.items()
        }
        self.weights = {name: array.astype(np.float64) for name, array in self._stored.items()}

    def save(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        tensors = {f"{name}.weight": array for name, array in self._stored.items()}
        save_file(tensors, folder / "model.safetensors")
        words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    def logits(self, tokens):
        x = self.weights["model.embed_tokens"][tokens]
        future = np.triu(np.full((len(tokens),) * 2, -np.inf), 1)
        for layer in range(LAYERS):
            before, q, k, v, o, after, gate, up, down = (
                self.weights[f"model.layers.{layer}.{name}"] for name in _LAYER
            )
            q, k, v = (_heads(_normed(x, before) @ weight.T) for weight in (q, k, v))
            shares = np.exp(_rotated(q) @ _rotated(k).mT / SIZE**0.5 + future)
            mixed = shares / shares.sum(-1, keepdims=True) @ v
            x = x + mixed.transpose(1, 0, 2).reshape(x.shape) @ o.T
            gate, up = (_normed(x, after) @ weight.T for weight in (gate, up))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ down.T
        return _normed(x, self.weights["model.norm"]) @ self.weights["lm_head"].T

    def chooses(self, prompt, answer):
        """Whether `answer` is the greedy one."""
        rows = self.logits(prompt + answer[:-1])[len(prompt) - 1 :]
        return rows.argmax(1).tolist() == answer


def _normed(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight


def _heads(x):
    heads = x.reshape(len(x), -1, SIZE).transpose(1, 0, 2)
    return heads.repeat(HEADS // len(heads), 0)


def _rotated(x):
    angles = np.outer(range(x.shape[1]), CONFIG["rope_theta"] ** -np.linspace(0, 1, 8, False))
    turned = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


KERNEL = np.random.default_rng(0).normal(size=(5, 3, 3, 3)).astype(np.float32)


def write_graph(path, text, **weights):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    onnx.save(model, path)
    return path


def write_cnn(path, side="8"):
    signature = f"(float[N, 3, {side}, {side}] x) => (float[N, 5, 1, 1] y)"
    body = "{ c = Conv(x, kernel) r = Relu(c) y = GlobalAveragePool(r) }"
    return write_graph(path, f"{signature} {body}", kernel=KERNEL)


def cnn(x):
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    return np.einsum("nchwij,kcij->nkhw", windows, KERNEL).clip(0).mean((2, 3), keepdims=True)
