"""Random models, as narrow as the product takes, so that its own bookkeeping is what costs."""

import json
from pathlib import Path

import numpy as np
import onnx
import tokenizers
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

WIDTH = 32
START, END = "<|im_start|>", "<|im_end|>"
LETTERS = "abcdefghijklmnopqrstuvwxyz .,\n<|>_"
_VOCABULARY = 64
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MATRICES = {
    "self_attn.q_proj": WIDTH,
    "self_attn.k_proj": WIDTH // 2,
    "self_attn.v_proj": WIDTH // 2,
    "self_attn.o_proj": WIDTH,
    "mlp.gate_proj": WIDTH,
    "mlp.up_proj": WIDTH,
    "mlp.down_proj": WIDTH,
}


def write_checkpoint(
    folder: Path, layers: int, context: int = 256, window: int | None = None
) -> Path:
    """A Mistral with a token for each of `LETTERS`, a chat template and no end token."""
    folder.mkdir(parents=True)
    config = {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": context,
        "sliding_window": window,
        "tie_word_embeddings": True,
        "eos_token_id": None,
    }
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (_VOCABULARY, WIDTH), "norm": (WIDTH,)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}": (rows, WIDTH) for name, rows in _MATRICES.items()}
        shapes |= {f"layers.{layer}.{at}_layernorm": (WIDTH,) for at in ("input", "post_attention")}
    fresh = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": fresh.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    _tokenizer().save(str(folder / "tokenizer.json"), pretty=False)
    return folder


def _tokenizer() -> tokenizers.Tokenizer:
    letters = [letter.replace(" ", "Ġ").replace("\n", "Ċ") for letter in LETTERS]
    merges = [("Ġ", letter) for letter in letters if letter != "Ġ"]
    merges = merges[: _VOCABULARY - len(letters) - 2]
    pieces = [*letters, *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([START, END])
    return backend


def write_graph(path: Path, blocks: int) -> Path:
    """Residual blocks of two tensors, each in a file of its own, and a Concat of all their outputs.

    Every block has an Identity, for `slim` to take out.
    """
    fresh, nodes, tensors = np.random.default_rng(0), [], []
    for at in range(blocks):
        for name, shape in ((f"w{at}", (WIDTH, WIDTH)), (f"b{at}", (WIDTH,))):
            tensors.append(numpy_helper.from_array(fresh.normal(0, 0.1, shape).astype("f"), name))
        steps = [
            ("MatMul", [f"x{at}", f"w{at}"], f"product{at}"),
            ("Add", [f"product{at}", f"b{at}"], f"sum{at}"),
            ("Tanh", [f"sum{at}"], f"active{at}"),
            ("Identity", [f"active{at}"], f"same{at}"),
            ("Add", [f"x{at}", f"same{at}"], f"x{at + 1}"),
        ]
        nodes += [helper.make_node(op, inputs, [out], f"/{out}") for op, inputs, out in steps]
    nodes.append(helper.make_node("Concat", [f"x{at + 1}" for at in range(blocks)], ["y"], axis=0))
    ends = [("x0", [4, WIDTH]), ("y", [4 * blocks, WIDTH])]
    first, last = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in ends)
    graph = helper.make_graph(nodes, "blocks", [first], [last], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    path.parent.mkdir(parents=True)
    onnx.save(
        model, path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )
    return path
