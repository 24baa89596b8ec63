"""A vision-language bundle built by hand, with what stock onnxruntime and NumPy make of it."""

import json

import numpy as np
import onnxruntime
import tokenizers
from engine_graphs import Graph, decoder
from onnx import TensorProto

HIDDEN, IMAGE_TOKEN = 64, 199
# Only lists are read, and a string would be dropped, as by the first templates for SmolVLM.
TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }} {% endif %}"
    "{% endfor %}{% endfor %}"
)
CONFIG = {
    "model_type": "idefics3",
    "image_token_id": IMAGE_TOKEN,
    "scale_factor": 1,
    "vision_config": {"image_size": 8, "patch_size": 1},
}
# A tile is 8 pixels a side, and each pixel is a token.
PREPROCESSOR = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}


def tokenizer(image_token="<image>"):
    """w0 to w192, and then the tokens around an image."""
    special = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    special += ["<global-img>", "<fake_token_around_image>", image_token]
    words = [*(f"w{index}" for index in range(193)), *special]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "w0")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    return json.loads(backend.to_str())


def tower(width=HIDDEN, seed=0):
    g = Graph(seed)
    g.inputs, g.outputs = {}, ["image_features"]
    x = g.input("pixel_values", TensorProto.FLOAT, ["batch", "tiles", 3, 8, 8])
    x = g.op("Transpose", g.op("Reshape", x, g.store([-1, 3, 64])), perm=[0, 2, 1])
    x = g.linear("up", x, 3, 512)
    g.op("Identity", g.linear("down", x, 512, width), name="image_features")
    return g


class Model:
    def __init__(self):
        self.tower, self.decoder, self.embedding = tower(), decoder(positions=2048), Graph()
        del self.decoder.nodes["embed"], self.decoder.inputs["input_ids"]
        self.table = self.decoder.tensors.pop("table")
        self.decoder.input("inputs_embeds", TensorProto.FLOAT, [1, "tokens", HIDDEN])
        for node in self.decoder.nodes.values():
            node.input[:] = ["inputs_embeds" if name == "embed" else name for name in node.input]
        self.embedding.outputs = ["inputs_embeds"]
        self.embedding.op(
            "Gather", self.embedding.store(self.table), "input_ids", name="inputs_embeds"
        )

    def save(self, folder, **files):
        self.tower.save(folder, "vision_encoder")
        self.embedding.save(folder, "embed_tokens")
        usual = {"config": CONFIG, "preprocessor_config": PREPROCESSOR, "tokenizer": tokenizer()}
        usual["tokenizer_config"] = {"chat_template": TEMPLATE}
        return self.decoder.save(folder, "decoder_model_merged", **usual | files)

    def reference(self, ids, tiles):
        """The logits, with the pixels of `tiles` in the places of the image tokens."""
        embeds, dense = self.table[ids], self.tower.dense
        pixels = np.reshape(tiles, (-1, 3)) / 127.5 - 1
        embeds[np.equal(ids, IMAGE_TOKEN)] = pixels @ dense["up.weight"].T @ dense["down.weight"].T
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(self.decoder.model().SerializeToString(), options)
        feeds = {name: np.zeros((1, 2, 0, 16), np.float32) for name in self.decoder.inputs}
        feeds["inputs_embeds"], feeds["total"] = embeds[None], np.array(len(ids), np.int32)
        feeds["last"] = np.array([len(ids) - 1], np.int32)
        return session.run(["logits"], feeds)[0][0]


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def ask(*parts):
    """A user's message, in which whatever is not a string is an image."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return [{"role": "user", "content": content}]
