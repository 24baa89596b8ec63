"""What the examples start from, and every way in which CI's run differs from a reader's."""

import json
import shutil
import subprocess
from pathlib import Path

from export_reference import write_tiny
from vision_checkpoints import write_tiny_vlm

ROOT = Path(__file__).resolve().parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RESNET = "microsoft/resnet-50"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _llama(folder):
    import tokenizers
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    write_tiny(
        folder,
        num_hidden_layers=6,
        vocab_size=258,
        max_position_embeddings=2048,
        bos_token_id=256,
        eos_token_id=257,
        tie_word_embeddings=True,
        initializer_range=0.08,  # with larger weights, it loses far more at 4 bits than SmolLM2
    )
    letters = {letter: n for n, letter in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML
    ).save_pretrained(folder)


def _resnet(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)


# Tiny random checkpoints. Each is put in a folder of its Hub id's name, which wins over the Hub.
STAND_INS = {
    SMOL: _llama,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": _llama,
    VLM: lambda folder: write_tiny_vlm(folder, "idefics3"),
    RESNET: _resnet,
}
# With those, a pattern in an example is replaced, to shorten work that no model's size bounds.
SWAPS = {
    r"c\+\+ -O2 ": "c++ ",
    r"modelkiln native build my-kernels ": r"\g<0>--variant cpu ",
    r"--method gptq (?=--eval)": rf"\g<0>--calibration '{ROOT}/LICENSE' ",
    r"modelkiln train-draft ": r"\g<0>--tokens 2000 --steps 2 ",
}


def _photo(path, _):
    import skimage

    shutil.copy(Path(skimage.data_dir, "rocket.jpg"), path)


def _pictures(*names):
    def make(path, _):
        import skimage

        path.mkdir()
        for name in names:
            shutil.copy(Path(skimage.data_dir, name), path)

    return make


def _copy(name):
    return lambda path, _: shutil.copy(ROOT / name, path)


def _graph(path, _):
    from passes_graphs import linear

    linear(path)


def _kernels(path, givens):
    from modelkiln.nativebuild import build, init

    init(path, binding="tvm-ffi" if givens.real else "c")  # which compiles in a third of the time
    build(path, variants=() if givens.real else ["cpu"])


def _adapter(path, givens):
    import numpy as np
    from safetensors.numpy import save_file

    width = json.loads((givens.get("smol") / "config.json").read_text())
    layers, width = width["num_hidden_layers"], width["hidden_size"]
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{side}.weight": (
            np.random.default_rng(layer).normal(0, 0.02, shape).astype("f4")
        )
        for layer in range(layers)
        for side, shape in (("A", (8, width)), ("B", (width, 8)))
    }
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    path.mkdir()
    save_file(tensors, path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text(json.dumps(config))


def _export(model, **options):
    def make(path, givens):
        from modelkiln.export import export

        export(givens.model(model), path, **options)

    return make


def _quantize(source):
    def make(path, givens):
        from modelkiln.quantize import quantize

        quantize(givens.get(source), path, mode="q4")

    return make


def _build(source, **limits):
    def make(path, givens):
        from modelkiln.engine import build

        build(givens.get(source), path, **limits)

    return make


# What a page may ask for with `given`. Each is made once, by a function of its path and `Givens`.
GIVEN = {
    "smol": _export(SMOL),
    "smol-q4": _quantize("smol"),
    "smol-engine": _build("smol-q4", max_input_len=2048),
    "vlm": _export(VLM),
    "resnet": _export(RESNET, trace=True),
    "model.onnx": _graph,
    "onnx/model.onnx": _graph,
    "manuals.txt": _copy("LICENSE"),
    "wikitext.txt": _copy("LICENSE"),
    "photo.jpg": _photo,
    "photos": _pictures("rocket.jpg", "coffee.png"),
    "other-photos": _pictures("chelsea.png"),
    "my-kernels": _kernels,
    "tests/flow/own_operator.cpp": _copy("tests/flow/own_operator.cpp"),
    "adapters/pirate": _adapter,
}


class Givens:
    def __init__(self, folder, real):
        self.folder, self.real = folder, real

    def model(self, name):
        return name if self.real else self._once(name, STAND_INS[name])

    def get(self, name):
        return self._once(name, lambda path: GIVEN[name](path, self))

    def give(self, name, folder):
        source, target = self.get(name), folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)

    def furnish(self, folder, text):
        """Make `folder` like a clone, with stand-ins for the models in `text` and its recipes."""
        listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "examples"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
        if "examples/recipes" in text:
            text += "".join(path.read_text() for path in folder.glob("examples/recipes/*.toml"))
        for name in () if self.real else filter(text.__contains__, STAND_INS):
            for place in (folder / name, folder / "examples/recipes" / name):
                place.parent.mkdir(exist_ok=True)
                place.symlink_to(self.model(name))

    def _once(self, name, make):
        if not (path := self.folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            make(path)
        return path
