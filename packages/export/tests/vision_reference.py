"""Running a vision-language checkpoint in transformers, and its bundle in onnxruntime."""

import json

import numpy as np
import onnxruntime


def load_processor(folder):
    """transformers' processor, on Pillow. Qwen's gets no video part, which needs torchvision."""
    import transformers

    family = json.loads((folder / "config.json").read_text())["model_type"]
    if not family.startswith("qwen"):
        return transformers.Idefics3Processor.from_pretrained(folder, backend="pil")

    class ImagesOnly(transformers.Qwen2VLProcessor):
        def check_argument_for_proper_class(self, name, argument):
            return None

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return ImagesOnly(images, tokenizer, None, chat_template=tokenizer.chat_template)


def processor_inputs(folder, messages, images=()):
    """NumPy inputs for a chat, in whose content each {"type": "image"} takes one of `images`."""
    processor = load_processor(folder)
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return dict(processor(text=[prompt], images=list(images) or None, return_tensors="np"))


def question(text, images=0):
    content = [{"type": "image"}] * images + [{"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def picture(height, width, seed=0):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def load_reference(folder):
    import torch
    import transformers

    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def as_torch(inputs):
    import torch

    return {name: torch.as_tensor(value) for name, value in inputs.items()}


def greedy_reference(model, inputs, count):
    """transformers' next `count` tokens, past any end of sequence, and the logits of each."""
    done = model.generate(
        **as_torch(inputs),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return done.sequences[0, -count:].tolist(), np.stack([row[0].numpy() for row in done.logits])


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def image_features(bundle, inputs, mode="fp32"):
    """One row for each image token."""
    session = open_session(bundle.parts["vision_encoder"][mode])
    feed = {"pixel_values": inputs["pixel_values"]}
    second = session.get_inputs()[1].name
    if second == "pixel_attention_mask":
        feed[second] = inputs[second].astype(bool)
    else:
        feed[second] = inputs["image_grid_thw"]
    (features,) = session.run(["image_features"], feed)
    return features.reshape(-1, features.shape[-1])


def prompt_positions(model, inputs):
    """[3, 1, tokens] by transformers' M-RoPE, or else [1, tokens]."""
    if not hasattr(model.model, "get_rope_index"):
        return np.arange(inputs["input_ids"].shape[1])[None]
    known = ("input_ids", "mm_token_type_ids", "image_grid_thw")
    arguments = as_torch({name: inputs[name] for name in known if name in inputs})
    return model.model.get_rope_index(**arguments)[0].numpy()


def run_bundle(bundle, inputs, positions, count, mode="fp32"):
    """The next `count` greedy tokens from the three graphs, and the logits of each."""
    embedder, decoder = (
        open_session(bundle.parts[part][mode]) for part in ("embed_tokens", "decoder_model_merged")
    )
    ids = inputs["input_ids"]
    (embeds,) = embedder.run(["inputs_embeds"], {"input_ids": ids})
    if "pixel_values" in inputs:
        image = json.loads((bundle.path / "config.json").read_text())["image_token_id"]
        embeds[ids == image] = image_features(bundle, inputs, mode)
    shapes = {value.name: value.shape for value in decoder.get_inputs()}
    outputs = [value.name.replace("present", "past_key_values") for value in decoder.get_outputs()]
    cache = {name: np.zeros((1, shapes[name][1], 0, shapes[name][3]), "f") for name in outputs[1:]}
    logits = []
    for step in range(count):
        feed = {
            "inputs_embeds": embeds,
            "attention_mask": np.ones((1, ids.shape[1] + step), np.int64),
        }
        if "position_ids" in shapes:
            feed["position_ids"] = positions
        cache = dict(zip(outputs, decoder.run(None, feed | cache), strict=True))
        logits.append(cache.pop("logits")[0, -1])
        (embeds,) = embedder.run(None, {"input_ids": logits[-1].argmax().reshape(1, 1)})
        positions = np.full_like(positions[..., :1], positions.max() + 1)
    return [int(row.argmax()) for row in logits], np.stack(logits)


class FiveParts:
    """Drives graphs A to E with the names, types and arithmetic of existing apps."""

    def __init__(self, bundle, mode="fp32"):
        self.a, self.b, self.c, self.d, self.e = (
            open_session(bundle.parts[f"QwenVL_{letter}"][mode]) for letter in "ABCDE"
        )
        self.cache_shape = self.e.get_inputs()[2].shape
        self.length = self.cache_shape[2]

    def embed(self, ids):
        padded = np.zeros(self.length, np.int32)
        padded[: len(ids)] = ids
        return self.b.run(
            ["hidden_states"], {"input_ids": padded, "ids_len": np.array([len(ids)])}
        )[0]

    def prompt(self, ids, image=None, position=5):
        """Hidden states, positions and length. `ids` has no tokens for the image."""
        hidden = self.embed(ids)
        (positions,) = self.c.run(["position_ids"], {"dummy": np.array(0, np.int32)})
        if image is None:
            return hidden, positions, len(ids)
        pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
        (embedded,) = self.a.run(["image_embed"], {"pixel_values": pixels})
        count = len(ids) + len(embedded)
        feed = {
            "hidden_states.1": hidden,
            "image_embed": embedded,
            "ids_len": np.array([count]),
            "ids_len_minus": np.array(count - position, np.int32),
            "split_factor": np.array(self.length - count - len(embedded), np.int32),
        }
        return *self.d.run(["hidden_states", "position_ids"], feed), count

    def generate(self, ids, count, image=None, position=5):
        """The next `count` tokens. The caches that they leave are in `keys` and `values`."""
        hidden, positions, new = self.prompt(ids, image, position)
        self.keys = self.values = np.zeros(self.cache_shape, np.float16)
        tokens, history = [], 0
        while len(tokens) < count:
            # What the apps pass, which is not the token's position.
            factor = (-89 if image else history - len(tokens) + 1) + len(tokens) if tokens else 0
            token, self.keys, self.values = self.e.run(
                ["max_logit_ids", "past_key_states", "past_value_states"],
                {
                    "hidden_states": hidden,
                    "attention_mask": np.array([0 if tokens else -65504], np.float16),
                    "past_key_states.1": self.keys,
                    "past_value_states.1": self.values,
                    "history_len": np.array([history]),
                    "ids_len": np.array([new]),
                    "position_ids": positions,
                    "pos_factor": np.array([factor], np.float16),
                },
            )
            tokens.append(int(token))
            hidden, history, new = self.embed(tokens[-1:]), history + new, 1
        return tokens


def five_part_prompt(folder, image, before="Look"):
    """transformers' inputs for an image that needs no resizing, and the ids that apps make.

    Four letters `before` it put the image at the default position.
    """
    slot = "<|image_pad|>" if image else ""
    text = f"{before}<|vision_start|>{slot}<|vision_end|>What is this?<|im_end|>\n"
    images = {"images": [image], "do_resize": False} if image else {}
    inputs = dict(load_processor(folder)(text=[text], return_tensors="np", **images))
    return inputs, inputs["input_ids"][inputs["mm_token_type_ids"] == 0]
