import json

import numpy as np
import pytest
from export_reference import TINY
from safetensors.numpy import save_file

LAYER_SHAPES = {
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
    "mlp.down_proj": (64, 128),
}


@pytest.fixture
def checkpoint(tmp_path):
    """A tiny untied Llama, written without torch."""
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    shapes = {"model.embed_tokens": (512, 64), "lm_head": (512, 64), "model.norm": (64,)}
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in LAYER_SHAPES.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(0, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | TINY, indent=2))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}\n')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\n→\n", encoding="utf-8")
    return folder
