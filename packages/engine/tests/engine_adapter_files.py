"""A PEFT folder that fits the decoder of `engine_graphs`."""

import json

import numpy as np
from safetensors.numpy import save_file


def name_modules(graph):
    for name, node in graph.nodes.items():
        if node.op_type == "MatMul":
            node.metadata_props.add(key="modelkiln.module", value=name)


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    shapes = {"v0.lora_A.weight": (4, 64), "v0.lora_B.weight": (32, 4)}
    tensors = {name: random.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
