"""Tracing a transformers checkpoint."""

import os
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract import Bundle, progress
from modelkiln.contract.textfiles import read_json
from modelkiln.export.checkpoint import locate
from modelkiln.export.companions import copy_companions
from modelkiln.export.layout import CONFIG
from modelkiln.export.tracing.modalities import examples_for
from modelkiln.export.tracing.pretrained import load_pretrained, load_tokenizer, model_class
from modelkiln.export.tracing.writer import write_traced
from modelkiln.export.vision.preprocessor import read_preprocessor

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_NARROW = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}

_NO_CACHE = (
    "This graph takes a whole sequence and keeps no KV cache. In any ONNX runtime it scores text, "
    "and generates by running the sequence again for each token. `modelkiln quantize` and "
    "`modelkiln verify` take it; `modelkiln build`, `modelkiln run` and text generation in "
    "transformers.js do not."
)


def trace_checkpoint(
    name: str | os.PathLike[str], revision: str | None, folder: Path, earlier: Bundle
) -> None:
    checkpoint = locate(name, revision, check=model_class)
    source = checkpoint.folder
    model = load_pretrained(source)
    has_vocabulary = any(any(source.glob(pattern)) for pattern in _VOCABULARIES)
    tokenizer = load_tokenizer(source) if has_vocabulary else None
    arguments, axes = examples_for(model, tokenizer, read_preprocessor(source).values)
    if hasattr(tokenizer, "backend_tokenizer"):  # the checkpoint's own file replaces this one
        text = tokenizer.backend_tokenizer.to_str(pretty=True)  # type: ignore[union-attr]
        (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    copy_companions(source, folder, takes_text="input_ids" in arguments)
    config = read_json(source / CONFIG)
    stored_as = _NARROW.get(str(config.get("dtype") or config.get("torch_dtype")))
    write_traced(
        model, folder, earlier, arguments, axes, source=checkpoint.identity, stored_as=stored_as
    )
    if model.can_generate():
        progress.note(_NO_CACHE)
