"""Sound files to damage. Each function writes its own into an empty folder."""

import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from engine_adapter_files import write_adapter
from engine_graphs import decoder
from onnx import helper, numpy_helper
from safetensors.numpy import save_file
from usual_graphs import Usual

from modelkiln.contract.manifest import MANIFEST, Manifest, hash_file
from modelkiln.contract.onnx_weights import MODULE_KEY
from modelkiln.engine import build
from modelkiln.engine.lora import FOLDS
from modelkiln.engine.text.call_formats import FORMATS

ROOT = Path(__file__).parents[2]
ARCHIVE, INDEX = "demo-cpu.tar.gz", "model.safetensors.index.json"
LIMITS = {"max_kv_cache_capacity": 32, "max_batch_size": 1}


def edit_json(path, change):
    fields = json.loads(path.read_bytes())
    change(fields)
    path.write_text(json.dumps(fields))


def checkpoint(folder):
    """A Llama with one layer, in one shard."""
    linears = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = {f"layers.0.{name}": (8, 8) for name in linears} | {"embed_tokens": (8, 8), "norm": 8}
    shapes |= {f"layers.0.{name}_layernorm": 8 for name in ("input", "post_attention")}
    tensors = {f"model.{name}.weight": np.ones(shape, "f4") for name, shape in shapes.items()}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu"}
    config |= dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 8)
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"head_dim": 4, "max_position_embeddings": 32, "tie_word_embeddings": True}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": 2, "dtype": "float32"}
    config["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    (model := folder / "checkpoint").mkdir()
    save_file(tensors, model / "shard.safetensors")
    (model / "config.json").write_text(json.dumps(config))
    (model / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, "shard.safetensors")})
    )


def bundle(folder, storage="q4"):
    graph = decoder(storage=storage, vocabulary=32, inner=32, layers=1, positions=32, graph=Usual)
    for name, node in graph.nodes.items():
        if node.op_type == "MatMulNBits":
            node.metadata_props.add(key=MODULE_KEY, value=name)
    return graph.save(folder / "bundle", config={"model_type": "llama", "eos_token_id": 3})


def engine(folder, **options):
    build(bundle(folder), folder / "engine", **LIMITS | options)


def adapted_engine(folder):
    engine(folder, max_lora_rank=4)
    write_adapter(folder / "adapter", 0)
    settings = {"target_modules": ["v0"], "exclude_modules": "k.*", "use_rslora": True}
    settings |= {"rank_pattern": {"v0": 4}, "alpha_pattern": {"v0": 8}, "layers_to_transform": [0]}
    settings |= {"bias": "none", "use_dora": False, "base_model_name_or_path": "some/model"}
    edit_json(folder / "adapter/adapter_config.json", lambda config: config.update(settings))
    folds = {
        "scales": ["ADwAPAA8" * 10 + "ADwAPA=="],
        "inputs": {},
        "outputs": {"v0": 0},
    }  # 32 ones
    (folder / "engine" / FOLDS).write_text(json.dumps(folds))
    vouch_for(FOLDS, folder)


def vouch_for(name, folder):
    """Make the engine's manifest agree with one of its files."""
    path = folder / "engine" / name
    record = {"size": path.stat().st_size, "hash": hash_file(path)}
    edit_json(folder / "engine" / MANIFEST, lambda fields: fields["files"].update({name: record}))


def graph(folder):
    """A tensor in each place and each encoding that ONNX has, and some large enough to skim."""

    def large(name):
        return numpy_helper.from_array(np.arange(1024, dtype="f4").reshape(32, 32), name)

    def constant(name):
        return helper.make_node("Constant", [], [name], value=large(name))

    def value(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [32, "n"])

    outside = large("outside")
    (folder / "model.onnx_data").write_bytes(outside.raw_data)
    onnx.external_data_helper.set_external_data(outside, "model.onnx_data", 0, 4096)
    outside.ClearField("raw_data")
    kinds = ("FLOAT", "FLOAT16", "INT4", "INT64", "UINT32", "BOOL", "DOUBLE")
    tensors = [helper.make_tensor(k, getattr(onnx.TensorProto, k), [3], [1, 0, 1]) for k in kinds]
    tensors += [outside, large("inside"), numpy_helper.from_array(np.array(["a"], object), "text")]
    branch = helper.make_graph([constant("inner")], "branch", [], [value("inner")])
    nodes = [
        helper.make_node("If", ["BOOL"], ["y"], "if", then_branch=branch, else_branch=branch),
        helper.make_node("F", ["x", "inside"], ["z"], domain="own", axes=[1], mode="a", by=0.5),
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    function = helper.make_function("own", "F", ["a", "b"], ["c"], [constant("c")], opsets)
    main = helper.make_graph(nodes, "main", [value("x")], [value("y"), value("z")], tensors)
    model = helper.make_model(main, opset_imports=opsets, functions=[function])
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def _arrays():
    return {"a": np.ones((2, 3), "f4"), "b": np.ones(4, "f2"), "c": np.ones((0, 2), "i8")}


def safetensors(folder):
    save_file(_arrays(), folder / "model.safetensors", {"format": "pt"})


def npz(folder):
    np.savez(folder / "inputs.npz", **_arrays())


def pickled(folder, zipped):
    import torch

    state = {name: torch.from_numpy(array).t() for name, array in _arrays().items()}
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)


def payloads(folder):
    """The archive is made from `members.tar`, so damage to that gets past gzip's checksum."""
    with tarfile.open(folder / "members.tar", "w") as archive:
        for name, link in (("cpu/lib.so", ""), ("cpu/lib.so.1", "lib.so"), ("cpu/é", "")):
            header = tarfile.TarInfo(name)
            header.type, header.linkname = tarfile.SYMTYPE if link else tarfile.REGTYPE, link
            header.size = 0 if link else 100
            archive.addfile(header, io.BytesIO(b"x" * header.size))
    variant = {"format_version": 1, "name": "cpu", "library": "lib.so", "priority": 0}
    variant |= {"requires": ["avx2"], "machine": os.uname().machine, "architectures": ["sm_75"]}
    variant |= {"backend": "cpu", "binding": "c", "device_probe": "probe.so"}
    entry = {"variant": variant, "folder": "cpu", "archives": [{"name": ARCHIVE, "sha256": ""}]}
    (folder / "dist").mkdir()
    Manifest.write(folder / "dist", "payloads", source={}, options={"payloads": [entry]})
    repack(folder)


def repack(folder):
    data = gzip.compress((folder / "members.tar").read_bytes(), mtime=0)
    (folder / "dist" / ARCHIVE).write_bytes(data)
    listed = [{"name": ARCHIVE, "sha256": hashlib.sha256(data).hexdigest()}]
    path = folder / "dist" / MANIFEST
    edit_json(path, lambda manifest: manifest["options"]["payloads"][0].update(archives=listed))


def library(folder):
    flags = ["-shared", "-s", "-Wl,-rpath,$ORIGIN/../lib,--no-as-needed,-z,noseparate-code", "-lm"]
    command = [os.getenv("CXX", "c++"), "-xc++", "-", "-o", folder / "lib.so", *flags]
    subprocess.run(command, input=b"int one() { return 1; }", check=True)


def copy_of(name):
    return partial(shutil.copy, ROOT / name)


def batch(folder):
    (folder / "photo.png").touch()
    parts = [{"type": "text", "text": "Hello"}, {"type": "image", "image": "photo.png"}]
    schema = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    lines = [
        {"batch_size": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 4, "max_generate_length": 8},
        {"messages": [{"role": "user", "content": parts}], "lora_name": "own"},
        {"messages": [{"role": "user", "content": "Hello"}], "response_format": form},
    ]
    lines[0] |= {"apply_chat_template": True, "available_lora_weights": {"own": "."}}
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))


def tool_calls(folder):
    calls = [{"name": "fire", "arguments": {"cone": [10, {"glaze": 'a"}\\'}]}}] * 2
    (folder / "answer.txt").write_text("Now. ".join(form.write(calls) for _, form in FORMATS[::-1]))
