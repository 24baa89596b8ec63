"""Small vision-language checkpoints, written by transformers."""

import json

FAMILIES = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl")

# With the default initializer_range attention is so flat that position and mask errors hide.
TEXT = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
}
_SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
VISION = {
    "idefics3": _SIGLIP,
    "smolvlm": _SIGLIP,
    "qwen2_vl": {"depth": 2, "embed_dim": 32, "num_heads": 2, "mlp_ratio": 2, "hidden_size": 64},
    "qwen2_5_vl": {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
        "window_size": 56,
        "fullatt_block_indexes": [1],
    },
}

_SMOL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
_QWEN_TOKENS = [
    f"<|{name}|>"
    for name in (
        "endoftext",
        "im_start",
        "im_end",
        "image_pad",
        "video_pad",
        "vision_start",
        "vision_end",
    )
]
_CONTENT = (
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for item in message['content'] %}"
    "{{ 'IMAGE' if item['type'] == 'image' else item['text'] }}"
    "{% endfor %}{% endif %}"
)
_SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}: "
    + _CONTENT.replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    + _CONTENT.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Tiles of 32 pixels, 4 tokens each, at most 3 by 3 of them.
_SMOL_PREPROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "processor_class": "Idefics3Processor",
    "size": {"longest_edge": 96},
    "max_image_size": {"longest_edge": 32},
    "do_image_splitting": True,
    "do_pad": True,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "resample": 1,
}
# From 4 to 36 tokens for an image.
_QWEN_PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 4 * 28 * 28,
    "max_pixels": 36 * 28 * 28,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 3,
}
_STEPS = {"do_convert_rgb": True, "do_resize": True, "do_rescale": True, "do_normalize": True}


def write_tiny_vlm(folder, family, *, dtype="float32", text=None, vision=None, **settings):
    """A random checkpoint with a byte-level tokenizer, a chat template and a preprocessor.

    Token ids below 256 are bytes, and the special tokens follow. `text`, `vision` and `settings`
    change the config's two sections and its top level.
    """
    import torch
    import transformers

    qwen = family.startswith("qwen")
    special = _QWEN_TOKENS if qwen else _SMOL_TOKENS
    ids = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
    top = {"image_token_id": 259}
    if qwen:
        top |= {"video_token_id": 260, "vision_start_token_id": 261, "vision_end_token_id": 262}
        rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}
        own = {"rope_parameters": rope}
    else:
        own = {"model_type": "llama"}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        text_config=TEXT | ids | own | (text or {}),
        vision_config=VISION[family] | (vision or {}),
        **top | settings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.normal_(0, 0.2)
            elif parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, 0.2 if parameter.ndim == 2 else parameter[0].numel() ** -0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)

    template = _QWEN_TEMPLATE if qwen else _SMOL_TEMPLATE
    _byte_tokenizer(special).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    files = {
        "generation_config.json": ids,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": special[0],
            "eos_token": special[2],
            "chat_template": template,
        },
        "preprocessor_config.json": _STEPS | {"rescale_factor": 1 / 255},
    }
    if qwen:
        name = "Qwen2VLProcessor" if family == "qwen2_vl" else "Qwen2_5_VLProcessor"
        files["preprocessor_config.json"] |= _QWEN_PREPROCESSOR | {"processor_class": name}
    else:
        files["preprocessor_config.json"] |= _SMOL_PREPROCESSOR
        files["processor_config.json"] = {
            "processor_class": "Idefics3Processor",
            "image_seq_len": 4,
        }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    return folder


def _byte_tokenizer(special):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer
