"""KL divergence from the fp32 model, through each engine's own kernels and cache."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.files import text_digest
from benchmarks.method import INT8_CACHE_MODELS, LLAMA, OURS, OURS_INT8, WINDOW
from benchmarks.results import Block
from benchmarks.run import Run, record


def quality(run: Run, model: str) -> Iterator[Block]:
    assert run.text is not None
    block = run.block("quality", model)
    block.note = f"{run.text.name} (SHA-256 {text_digest(run.text)[:12]})"
    scores = {name: _score(run, name, model) for name in our_engines(model)}
    if LLAMA in run.peers:
        scores[LLAMA] = llama_score(run, model)
    for name, (description, figures) in scores.items():
        block.engines[name] = description
        record(block, name, **figures)
    yield block


def our_engines(model: str) -> list[str]:
    return [OURS, OURS_INT8] if model in INT8_CACHE_MODELS else [OURS]


def llama_score(run: Run, model: str) -> Any:
    """Kept with the model files: it is no timing, and changes only with llama.cpp or the text."""
    assert run.text is not None

    def make(target: Path) -> None:
        target.mkdir()
        (target / "score.json").write_text(json.dumps(_score(run, LLAMA, model)))

    key = [run.path(LLAMA, model).parent.name, run.files.reference(model, run.text).name]
    return json.loads((run.files.entry(f"score-{model}", key, make) / "score.json").read_text())


def _score(run: Run, engine: str, model: str) -> tuple[str, dict[str, float]]:
    assert run.text is not None
    reference = run.files.reference(model, run.text)
    with run.worker(engine, model, WINDOW) as worker:
        figures = worker.call("quality", reference)
        return worker.description, figures | {"weight_bytes": worker.call("weight_bytes")}
