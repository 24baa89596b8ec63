"""SmolLM2's engines, kept in the work folder for the benchmarks that have no peer."""

import argparse
from pathlib import Path

from benchmarks import method
from benchmarks.files import Files
from benchmarks.processes import Argv, modelkiln, run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=method.THREADS)
    parser.add_argument("--work-dir", type=Path, default=Path("build/bench"), help="for engines")


def add_choice(parser: argparse.ArgumentParser) -> None:
    """For a benchmark of one engine, which `chosen` then gives."""
    parser.add_argument("--model", choices=method.MODELS, default="135M")
    parser.add_argument("--engine", type=Path, help="in place of the model's q4 engine")
    add_arguments(parser)


def chosen(options: argparse.Namespace) -> Path:
    return Path(options.engine or cached_engine(Files(options.work_dir), options.model, "q4"))


def cached_engine(files: Files, model: str, mode: str, draft: Path | None = None) -> Path:
    """Kept until the checkpoint or the draft changes. Delete it to try a change of the builder."""
    checkpoint = files.checkpoint(model)

    def quantize(target: Path) -> None:
        run(modelkiln("export", checkpoint, "-o", target.with_name("bundle")))
        run(modelkiln("quantize", target.with_name("bundle"), "-o", target, "--mode", mode))

    def build(target: Path) -> None:
        bundle = files.entry(f"drafting-{model}-{mode}", checkpoint.name, quantize)
        into: Argv = ["build", "--engine-dir", target, "--max-input-len", "2048", "--onnx-dir"]
        run(modelkiln(*into, bundle, *["--eagle-base"] * bool(draft)))
        if draft is not None:
            head = target.with_name("head")
            run(modelkiln("export", draft, "-o", head))
            run(modelkiln("quantize", head, "-o", target.with_name("q"), "--mode", mode))
            run(modelkiln(*into, target.with_name("q"), "--eagle-draft"))

    changed = draft and [(path, path.stat().st_mtime) for path in sorted(draft.resolve().iterdir())]
    name = f"drafting-{model}-{mode}-{'eagle' if draft else 'engine'}"
    return files.entry(name, [checkpoint.name, changed], build)
