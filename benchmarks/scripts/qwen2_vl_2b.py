"""FOLDER: take Qwen2-VL-2B's shape through each stage, and print peak memory and sizes.

The weights are random. They and the outputs, 12 GB at most, go in a temporary folder in FOLDER.

Example: python benchmarks/scripts/qwen2_vl_2b.py /var/tmp
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

Shapes = dict[str, tuple[int, ...]]

CONFIG: dict[str, Any] = {
    "architectures": ["Qwen2VLForConditionalGeneration"],
    "model_type": "qwen2_vl",
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "hidden_act": "silu",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "num_attention_heads": 12,
    "num_hidden_layers": 28,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "rope_theta": 1e6,
    "sliding_window": 32768,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "vision_config": {
        "depth": 32,
        "embed_dim": 1280,
        "mlp_ratio": 4,
        "num_heads": 16,
        "in_chans": 3,
        "hidden_size": 1536,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "spatial_patch_size": 14,
        "temporal_patch_size": 2,
    },
}
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen2VLProcessor",
    "min_pixels": 3136,
    "max_pixels": 12845056,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}

_BF16_ONE = 0x3F80
_POOL = 1 << 24  # random values, of which each piece of a tensor takes a random stretch
_SPECIAL = {151645: "<|im_end|>", 151655: "<|image_pad|>"}
_TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<|image_pad|>' }}{% endfor %}"
_LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"


def shapes() -> Shapes:
    hidden, inner, width = CONFIG["hidden_size"], CONFIG["intermediate_size"], 1280
    cached = hidden // CONFIG["num_attention_heads"] * CONFIG["num_key_value_heads"]
    biased: Shapes = {
        "visual.merger.ln_q": (width,),
        "visual.merger.mlp.0": (4 * width, 4 * width),
        "visual.merger.mlp.2": (hidden, 4 * width),
    }
    plain: Shapes = {
        "model.embed_tokens": (CONFIG["vocab_size"], hidden),
        "model.norm": (hidden,),
        "visual.patch_embed.proj": (width, 3, 2, 14, 14),
    }
    for block in range(CONFIG["vision_config"]["depth"]):
        name = f"visual.blocks.{block}"
        biased |= {
            f"{name}.norm1": (width,),
            f"{name}.norm2": (width,),
            f"{name}.attn.qkv": (3 * width, width),
            f"{name}.attn.proj": (width, width),
            f"{name}.mlp.fc1": (4 * width, width),
            f"{name}.mlp.fc2": (width, 4 * width),
        }
    for layer in range(CONFIG["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        biased |= {
            f"{name}.self_attn.q_proj": (hidden, hidden),
            f"{name}.self_attn.k_proj": (cached, hidden),
            f"{name}.self_attn.v_proj": (cached, hidden),
        }
        plain |= {
            f"{name}.input_layernorm": (hidden,),
            f"{name}.post_attention_layernorm": (hidden,),
            f"{name}.self_attn.o_proj": (hidden, hidden),
            f"{name}.mlp.gate_proj": (inner, hidden),
            f"{name}.mlp.up_proj": (inner, hidden),
            f"{name}.mlp.down_proj": (hidden, inner),
        }
    weights = {f"{name}.weight": shape for name, shape in (plain | biased).items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def write_checkpoint(folder: Path) -> None:
    header, end = {}, 0
    for name, shape in shapes().items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    random = np.random.default_rng(0)
    pool = ((random.standard_normal(_POOL, np.float32) * 0.02).view("u4") >> 16).astype("<u2")
    folder.mkdir(parents=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes().items():
            size = math.prod(shape)
            if len(shape) == 1 and name.endswith(".weight"):
                file.write(np.full(size, _BF16_ONE, "<u2").tobytes())
                continue
            for done in range(0, size, _POOL // 2):
                stretch = pool[random.integers(_POOL // 2) :]
                file.write(stretch[: min(_POOL // 2, size - done)].tobytes())
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR, indent=2))
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))


def write_tokenizer(folder: Path) -> None:
    words = {_SPECIAL.get(token, f"w{token}"): token for token in range(CONFIG["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def measure(title: str, *arguments: object) -> None:
    """Run Python with `arguments`."""
    cost = Path(__file__).with_name("cost.py")
    command = [sys.executable, str(cost), sys.executable, *map(str, arguments)]
    peak = int(subprocess.check_output(command).split()[1])
    print(f"{title}: {peak / 1e6:,.0f} MB of memory", flush=True)


def stage(title: str, output: Path | None, *arguments: object) -> None:
    """Run a modelkiln command, whose last argument is `output` if it writes one."""
    measure(title, "-m", "modelkiln.cli", *arguments, *filter(None, [output]))
    if output is not None:
        for file in sorted([*output.rglob("*.onnx"), *output.glob("*.bin")]):
            size = sum(path.stat().st_size for path in file.parent.glob(f"{file.name}*"))
            print(f"  {file.name}: {size / 1e6:,.1f} MB", flush=True)


def main(folder: Path) -> None:
    names = ("checkpoint", "bundle", "quantized", "engine", "photo.png")
    checkpoint, bundle, quantized, engine, photo = (folder / name for name in names)
    write_checkpoint(checkpoint)
    write_tokenizer(checkpoint)
    Image.radial_gradient("L").resize((448, 448)).save(photo)
    print(f"{sum(map(math.prod, shapes().values())):,} parameters", flush=True)

    stage("export", bundle, "export", checkpoint, "-o")
    for mode in ("q4", "q4f16"):
        stage(f"quantize {mode}", quantized, "quantize", bundle, "--mode", mode, "-o")
        stage(f"build {mode}", engine, "build", "--onnx-dir", quantized, "--engine-dir")
        shutil.rmtree(quantized)
        asked = ("w1", "--image", photo, "--max-tokens", 4)
        stage(f"generate {mode}", None, "generate", engine, *asked)
        shutil.rmtree(engine)
    shutil.rmtree(bundle)

    stage("export parts", bundle, "export", checkpoint, "--layout", "parts", "-o")
    stage("quantize parts q4f16", quantized, "quantize", bundle, "--mode", "q4f16", "-o")
    for graph in sorted(quantized.glob("onnx/*.onnx")):
        measure(f"load {graph.name} in onnxruntime", "-c", _LOAD, graph)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        main(Path(scratch))
