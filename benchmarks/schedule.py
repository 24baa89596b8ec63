"""A whole run: choose the sections, make their files, then measure and save."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.machine import others_cpu_seconds
from benchmarks.method import LLAMA, MODELS, OURS, SECTIONS, THREADS
from benchmarks.processes import BenchmarkError, say
from benchmarks.results import Block, Results
from benchmarks.run import Run
from benchmarks.sections import costs, quality, speed

# Sections that are measured together, and by what.
_STEPS: dict[tuple[str, ...], Callable[[Run, str], Iterator[Block]]] = {
    ("short", "batch"): speed.short_and_batch,
    ("long",): speed.long,
    ("overhead",): speed.overhead,
    ("memory",): costs.memory,
    ("startup",): costs.startup,
    ("convert",): costs.convert,
    ("quality",): quality.quality,
}


def plan(
    only: Sequence[str] | None, models: Sequence[str] | None, text: Path | None
) -> dict[str, list[str]]:
    """The models for each section.

    A section keeps to the models of its targets. One that `only` names, and that has none of those
    among `models`, is run on `models` instead.
    """
    chosen = [model for model in MODELS if not models or model in models]
    sections = {}
    for section, usual in SECTIONS.items():
        if not only or section in only:
            sections[section] = [model for model in chosen if model in usual]
            if only and not sections[section]:
                sections[section] = chosen
    if text is None and "quality" in sections:
        if only:
            raise BenchmarkError("The `quality` section needs a text to score: give --text FILE.")
        say("Leaving out the `quality` section, which needs --text FILE.")
        del sections["quality"]
    if text is not None and "quality" not in sections:
        raise BenchmarkError("--text is for the `quality` section, which --only leaves out.")
    return {section: models for section, models in sections.items() if models}


def prepare(run: Run) -> None:
    """Make every file first, so that a missing tool shows at once and no rounds are disturbed."""
    for section, models in run.plan.items():
        for model in models:
            if section == "convert":
                run.files.checkpoint(model)
                if LLAMA in run.peers:
                    run.files.converter()
                continue
            engines = quality.our_engines(run, model) if section == "quality" else [OURS]
            if section in ("short", "long"):
                engines += run.peers
            elif section in ("startup", "quality") and LLAMA in run.peers:
                engines.append(LLAMA)
            for engine in engines:
                run.path(engine, model)
            if section == "quality" and run.text:
                run.files.reference(model, run.text)
                for engine in quality.llama_files(run, model):
                    quality.llama_score(run, engine, model)


def measure(run: Run, results: Results, output: Path) -> None:
    for sections, step in _STEPS.items():
        for model in MODELS:
            if not any(run.wants(section, model) for section in sections):
                continue
            start, others = time.monotonic(), others_cpu_seconds()
            blocks = list(step(run, model))
            seconds = time.monotonic() - start
            disturbance = max(0, others_cpu_seconds() - others) / (seconds * THREADS)
            for block in blocks:
                block.seconds, block.disturbance = seconds, disturbance
                results.put(block)
                say(f"{block.section} {model}: {seconds:.0f} s, other programs {disturbance:.0%}")
            results.save(output)
