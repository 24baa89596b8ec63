"""CHECKPOINT BUNDLE TARGET: an importance matrix of the text that gptq calibrates BUNDLE on.

As in `llama-imatrix`, which llama-cpp-python does not build, that is the mean square of each input
of each linear. TARGET is an .npz file of those, under the tensors' names in a GGUF file.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.method import THREADS
from modelkiln.quantize.gptq.data import Texts
from modelkiln.quantize.source import open_source

_NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_BATCH = 4


def main(checkpoint: Path, bundle: Path, target: Path) -> None:
    source = open_source(bundle)
    ids = torch.from_numpy(Texts(source, source.parts["model"], THREADS).sampled())
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).model
    powers: dict[str, torch.Tensor] = {}

    def add(name: str, _module: object, inputs: tuple[torch.Tensor]) -> None:
        powers[name] = inputs[0].square().sum((0, 1)) / ids.numel() + powers.get(name, 0)

    for index, layer in enumerate(model.layers):
        for module, name in _NAMES.items():
            hook = partial(add, f"blk.{index}.{name}.weight")
            layer.get_submodule(module).register_forward_pre_hook(hook)
    with torch.inference_mode():
        for batch in ids.split(_BATCH):
            model(batch, use_cache=False)
    np.savez(target, **{name: power.numpy() for name, power in powers.items()})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
