"""FOLDER: export Qwen2-VL-2B's shape in both layouts, and print peak memory and sizes.

The weights are random. FOLDER keeps the checkpoint (4.4 GB) for the next run, and each bundle
(5 GB) is removed once stock onnxruntime has loaded its graphs, which takes 12 GB of memory.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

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
_EXPORT = (
    "import sys; from modelkiln.export import export; export(*sys.argv[1:3], layout=sys.argv[3])"
)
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


def peak_megabytes(program: str, *arguments: object) -> float:
    cost = Path(__file__).with_name("cost.py")
    command = [sys.executable, str(cost), sys.executable, "-c", program, *map(str, arguments)]
    return int(subprocess.check_output(command).split()[1]) / 1e6


def main(checkpoint: Path) -> None:
    if not checkpoint.exists():
        write_checkpoint(checkpoint)
    print(f"{sum(map(math.prod, shapes().values())):,} parameters")
    for layout in ("hub", "parts"):
        with tempfile.TemporaryDirectory(dir=checkpoint.parent) as scratch:
            bundle = Path(scratch) / layout
            peak = peak_megabytes(_EXPORT, checkpoint, bundle, layout)
            print(f"{layout}: exported in {peak:,.0f} MB of memory")
            for graph in sorted(bundle.glob("onnx/*.onnx")):
                size = sum(path.stat().st_size for path in graph.parent.glob(f"{graph.name}*"))
                peak = peak_megabytes(_LOAD, graph)
                print(f"  {graph.name}: {size / 1e6:,.1f} MB, loaded in {peak:,.0f} MB of memory")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
