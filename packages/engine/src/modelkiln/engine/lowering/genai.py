"""What onnxruntime-genai's builder says in its nodes' names, and how it prunes the output head."""

import re

import onnx_ir as ir

from modelkiln.contract.onnx_weights import LAYER_KEY, MODULE_KEY
from modelkiln.engine.lowering.casts import redirect
from modelkiln.engine.lowering.patterns import Anything, Integers, Node, Number
from modelkiln.engine.lowering.splitting import PARTS_KEY

PRODUCER = "onnxruntime-genai"

_MODULE = re.compile(r"/(.+)/(?:MatMul|Gather)\w*")
_LAYER_START = re.compile(r"/model/layers\.(\d+)/(?:input|final_norm)_layernorm/SkipLayerNorm")
_PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LAST_TOKEN = Node("Unsqueeze", Node("Gather", Anything("states"), Number(-1), axis=1), Integers(1))


def annotate(graph: ir.Graph) -> None:
    """Record the checkpoint's names of modules and layers, as `modelkiln export` does."""
    for node in graph:
        name, notes = node.name or "", node.metadata_props
        if found := _MODULE.fullmatch(name):
            module = found[1].replace("/attn/", "/self_attn/").replace("/", ".")
            parent, _, leaf = module.rpartition(".")
            notes.setdefault(MODULE_KEY, module)
            if leaf in _PACKED:
                notes[PARTS_KEY] = ",".join(f"{parent}.{part}" for part in _PACKED[leaf])
        elif (found := _LAYER_START.fullmatch(name)) and int(found[1]):
            notes.setdefault(LAYER_KEY, f"model.layers.{int(found[1]) - 1}")
        elif name == "/lm_head/prune/Unsqueeze" and (pruned := _LAST_TOKEN.find(node.outputs[0])):
            redirect(node.outputs[0], pruned["states"])  # a plan prunes for itself
