"""Writes what test_released_formats.py opens, with whichever modelkiln is installed.

Run it once for each new format version, from the repository's root:

    python -m tests.compatibility.write_release tests/compatibility/released/NAME
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.growth.models import write_checkpoint

from modelkiln import nativebuild
from modelkiln.engine import Engine, build
from modelkiln.export import export
from modelkiln.quantize import quantize

PROMPT = [{"role": "user", "content": "a kiln"}]
ENGINES = {
    "native-fp32": {"mode": "fp32", "backend": "native"},
    "native-q4": {"mode": "q4", "backend": "native", "activations": "float", "kv_dtype": "fp32"},
    "native-q4-int8": {"mode": "q4", "backend": "native"},
    "onnxruntime-q4": {"mode": "q4", "backend": "onnxruntime"},
}
ANSWER = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }\n'
PROJECT = """
[general]
name = "answer"
version = 1
license = "Apache-2.0"
backends = ["cpu"]

[kernel.answer]
backend = "cpu"
depends = []
src = ["answer.cpp"]
"""


def transformers_logits(checkpoint):
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)
    ids = tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True, return_dict=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return model(torch.tensor([ids])).logits[0, -1].tolist()


def write_payloads(folder):
    """A plain C library, whose `answer()` is 42."""
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        (project / "answer.cpp").write_text(ANSWER)
        (project / "build.toml").write_text(PROJECT)
        nativebuild.build(project, variants=["cpu"], jobs=1, ops_id="released")
        (packed,) = nativebuild.pack(project)
        shutil.copytree(packed, folder / "payloads")


def write_models(folder):
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = write_checkpoint(Path(scratch, "tiny"), layers=1, context=32)
        logits = {"transformers": transformers_logits(checkpoint)}
        bundle = export(checkpoint, folder / "bundle").path
    quantize(bundle, bundle, "q4")
    for name, options in ENGINES.items():
        with Engine.load(build(bundle, folder / name, **options), threads=1) as engine:
            logits[name] = engine.logits(PROMPT)[-1].tolist()
    rounded = {name: [round(each, 6) for each in row] for name, row in logits.items()}
    stored = {"prompt": PROMPT, "engines": ENGINES, "last_logits": rounded}
    (folder / "expected.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    (target,) = map(Path, sys.argv[1:])
    target.mkdir(parents=True)  # what a release wrote is never written again
    write_models(target)
    write_payloads(target)
