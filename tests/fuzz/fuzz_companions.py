"""Files that come with a model, whose syntax a library or a row of `TARGETS` reads.

What we make of their values gets the property tests, and no run of the fuzzer.
"""

import json
import shutil
from contextlib import suppress
from functools import partial

import engine_chats
import engine_vision
import fuzz_edits as edits
import fuzz_samples as samples
import numpy as np
import onnx_ir as ir
from eagle_reference import write_draft
from fuzz_targets import Target, export_checkpoint

from modelkiln.contract import ModelkilnError
from modelkiln.contract.manifest import MANIFEST
from modelkiln.engine import Engine, build
from modelkiln.engine.text.stream import TextStream
from modelkiln.engine.text.tokenizer import check_text_files
from modelkiln.engine.vision.processor import Processor
from modelkiln.export import export
from modelkiln.quantize.running.decoder import tokenize
from modelkiln.quantize.running.pictures import Preprocessor

SHARED = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": 1}
SHARED |= {"rescale_factor": 0.004, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TILES = (engine_vision.CONFIG, engine_vision.PREPROCESSOR | {"do_image_splitting": True}, "<image>")
SIZES = {"patch_size": 2, "temporal_patch_size": 2}
GRID = (
    {"model_type": "qwen2_vl", "vision_config": SIZES | {"spatial_merge_size": 2}},
    SIZES | {"merge_size": 2, "min_pixels": 64, "max_pixels": 640},
    "<|image_pad|>",
)


def save(folder, **files):
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


def text_files(folder):
    added = {"content": "<end>", "special": True, "lstrip": False, "normalized": False}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": added}
    config |= {"added_tokens_decoder": {"300": added}, "extra_special_tokens": ["<|im_start|>"]}
    config["chat_template"] = [{"name": "default", "template": engine_chats.CHATML}]
    backend = json.loads(engine_chats.sentencepiece().to_str())
    vocabulary = backend["model"]["vocab"]  # most of the edits would be of its bytes
    backend["model"]["vocab"] = {key: at for key, at in vocabulary.items() if key[:3] != "<0x"}
    save(folder, tokenizer=backend, tokenizer_config=config)
    save(folder, generation_config={"eos_token_id": [2, 3]})


def template(folder):
    text_files(folder)
    (folder / "chat_template.jinja").write_text(engine_chats.CHATML)


def chat(path):
    tokenizer = check_text_files(path.parent)
    ids = tokenizer.encode("the end") + tokenizer.encode_chat(engine_chats.user("Hello <s>"))
    for token in ids:
        TextStream(tokenizer, ids).push(token)


def vision_files(family, folder):
    config, settings, token = family
    text = engine_vision.TEMPLATE.replace("<image>", token)
    save(folder, config=config, preprocessor_config=SHARED | settings)
    save(folder, tokenizer=engine_vision.tokenizer(token), tokenizer_config={"chat_template": text})


def prepare_image(path):
    processor = Processor(path.parent, check_text_files(path.parent))
    (picture,) = processor.prepare(engine_vision.ask(engine_vision.noise(9, 20))).pictures
    next(processor.tiling.feeds(picture.image))


def classifier_files(folder):
    sizes = {"size": {"shortest_edge": 8}, "crop_pct": 0.875}
    save(folder, preprocessor_config=SHARED | sizes)


def prepare_sample(path):
    prepare = Preprocessor.of(path.parent, ir.Value(shape=ir.Shape([1, 3, 8, 8])))
    assert np.isfinite(prepare(engine_vision.noise(9, 20))).all()


def draft(folder):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 8)
    sizes |= {"num_attention_heads": 2, "draft_vocab_size": 6}
    write_draft(folder / "head", **sizes, eagle_aux_hidden_state_layer_ids=[0, 0, 0])


def paired_engine(folder):
    samples.checkpoint(folder)
    draft(folder)
    for source, role in (("checkpoint", "eagle_base"), ("head", "eagle_draft")):
        bundle = export(folder / source, folder / role)
        build(bundle, folder / "engine", **samples.LIMITS, **{role: True})


def build_draft(path):
    folder = path.parents[2]
    shutil.rmtree(folder / "output", ignore_errors=True)
    (path.parents[1] / MANIFEST).unlink(missing_ok=True)
    build(path.parents[1], folder / "output", eagle_draft=True, **samples.LIMITS)


def run_pair(path):
    engine = next(parent for parent in path.parents if parent.name == "engine")
    if path.name != MANIFEST:
        samples.vouch_for(str(path.relative_to(engine)), engine.parent)
    with Engine.load(engine, threads=1, tree_size=3) as loaded, suppress(ModelkilnError):
        loaded.generate([1, 3, 4], max_tokens=4, ignore_eos=True)


def _of_text(name, write=text_files, edit=edits.of_json):
    return Target(name, write, chat, edit, (name, "has no chat template"))


def _of_vision(name, family):
    return Target(
        name, partial(vision_files, family), prepare_image, edits.of_json, ("config.json",)
    )


def _of_draft(name, edit):
    return Target(f"head/{name}", draft, export_checkpoint, edit, (name, "/head"))


def _of_pair(name, edit=edits.of_json):
    return Target(f"engine/{name}", paired_engine, run_pair, edit, ("/engine",))


COMPANIONS = {
    "tokenizer": _of_text("tokenizer.json"),
    "tokenizer-config": _of_text("tokenizer_config.json"),
    "chat-template": _of_text("chat_template.jinja", template, edits.of_bytes),
    "tiles": _of_vision("preprocessor_config.json", TILES),
    "tiles-config": _of_vision("config.json", TILES),
    "grid": _of_vision("preprocessor_config.json", GRID),
    "grid-config": _of_vision("config.json", GRID),
    "calibration-images": Target(
        "preprocessor_config.json", classifier_files, prepare_sample, edits.of_json
    ),
    "calibration-tokenizer": Target(
        "tokenizer.json", text_files, lambda path: tokenize(path.parent, "the end"), edits.of_json
    ),
    "draft-config": _of_draft("config.json", edits.of_json),
    "draft-tensors": _of_draft("model.safetensors", edits.of_safetensors),
    "draft-graph": Target(
        "eagle_draft/onnx/model.onnx", paired_engine, build_draft, edits.of_onnx, ("/eagle_draft",)
    ),
    "draft-manifest": _of_pair(MANIFEST),
    "draft-plan": _of_pair("eagle/plan.json"),
    "draft-tokens": _of_pair("eagle/token_ids.bin", edits.of_bytes),
}
