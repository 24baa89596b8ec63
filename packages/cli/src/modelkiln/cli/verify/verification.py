"""Running a subject and its source on one sample, and judging the difference."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from modelkiln.cli.verify.comparison import TOLERANCES, Errors, Tolerance, compare
from modelkiln.cli.verify.engines import ProbedEngine
from modelkiln.cli.verify.graphs import Graphs
from modelkiln.cli.verify.material import Request
from modelkiln.cli.verify.recording import Recording, Reference, Sample, rows
from modelkiln.cli.verify.report import Report, Result
from modelkiln.cli.verify.samples import make_sample
from modelkiln.cli.verify.sources import NoSource, Source, find_source
from modelkiln.cli.verify.subjects import Subject, find_subjects
from modelkiln.contract import InputError, progress
from modelkiln.contract.bundle import FIVE_PARTS
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.leftovers import temporary_folder
from modelkiln.contract.textfiles import read_json

# The mode whose rounding each type of KV cache brings to an engine.
_CACHE_MODES = {"fp32": "fp32", "fp16": "fp16", "int8": "q8w"}


def verify(
    path: Path,
    source: str | None = None,
    mode: str | None = None,
    *,
    tolerance: float | None = None,
    request: Request | None = None,
    threads: int | None = None,
    runner: str | None = None,
) -> Report:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be a number from 0, such as 0.01, not {tolerance}.")
    threads, subjects = thread_count(threads), find_subjects(path, mode)
    config = subjects[0].folder / "config.json"
    if config.is_file() and "draft_vocab_size" in read_json(config):
        raise InputError(
            f"{path} is an EAGLE draft, which transformers cannot run. "
            "A draft cannot change an answer, so verify its base."
        )
    if runner is not None and subjects[0].plan is None:
        raise InputError(f"--runner is for an engine, and {path} is not one. Leave it out.")
    results, skipped = [], {}
    load = lru_cache(1)(partial(_load_checkpoint, threads))  # one serves every mode
    with temporary_folder() as scratch:
        for subject in subjects:
            try:
                found = find_source(subject, source, scratch)
            except NoSource as error:
                skipped[_name(subject)] = str(error)
                continue
            results.append(
                _verify(subject, found, tolerance, request or Request(), load, threads, runner)
            )
    if not results:
        raise InputError(next(iter(skipped.values())))
    return Report(results, skipped)


def _verify(
    subject: Subject,
    source: Source,
    given: float | None,
    request: Request,
    load: Callable[[Path, str | None], Reference],
    threads: int,
    runner: str | None,
) -> Result:
    tolerance = _tolerance(subject) if given is None else Tolerance(given, given)
    sample = make_sample(subject, source.folder, request)
    if source.graphs:
        reference: Reference = Graphs(source.graphs, threads, forcing=True)
    else:
        auto = "AutoModelForImageTextToText" if sample.places else "AutoModelForCausalLM"
        reference = load(source.folder, auto if sample.ids else None)
    with progress.stage(f"Verifying {subject.mode}"), np.errstate(all="ignore"):
        errors = _measure(subject, reference, sample, threads, runner)
    altered = subject.altered()
    notes = [*source.notes, *(f"{file} has changed since it was written." for file in altered)]
    if not errors.layers:
        notes.append("It shares no layer's or value's name with the source: only outputs count.")
    damage = None
    if altered and subject.plan:
        damage = "the engine's files have changed, so it will not load. Build it again."
    elif altered and given is None and not subject.rewritten:
        # A mode's tolerance has room for its rounding, and so for damage of that size.
        damage = (
            "its weights have changed since they were written. Make it again, or give "
            "--tolerance to judge it by its errors alone."
        )
    described = (_name(subject), subject.mode, source, sample.description)
    return Result(*described, tolerance, errors, damage, notes)


def _measure(
    subject: Subject, reference: Reference, sample: Sample, threads: int, runner: str | None
) -> Errors:
    model: Graphs | ProbedEngine
    if subject.plan is None:
        model = Graphs(subject.graphs, threads)
    else:
        model = ProbedEngine(subject.folder, subject.graphs, threads, runner)
    shared = reference.match(model.names)
    found, free = Recording(), Recording()
    model.run(sample, {layer: name for layer, (name, _) in shared.items()}, found)
    del model  # before the reference's graphs are loaded
    taps = {layer: name for layer, (_, name) in shared.items()}
    reference.run(sample, taps, free)
    if not found.outputs.keys() & free.outputs.keys():
        raise InputError(
            f"{_name(subject)} gives {', '.join(found.outputs)}, but its source gives "
            f"{', '.join(free.outputs)}. Name a source with the same outputs."
        )
    given = {layer: rows(pieces) for layer, pieces in found.layers.items()}
    sizes = {layer: sum(piece.size for piece in pieces) for layer, pieces in free.layers.items()}
    forced = Recording({layer: x for layer, x in given.items() if x.size == sizes.get(layer)})
    reference.run(sample, taps, forced)
    return compare(sample, found, free, forced)


def _load_checkpoint(threads: int, folder: Path, auto: str | None) -> Reference:
    from modelkiln.cli.verify.checkpoints import Pretrained

    return Pretrained(folder, auto, threads)


def _tolerance(subject: Subject) -> Tolerance:
    """That of the coarsest thing in the subject."""
    modes = subject.modes
    if subject.plan is not None:
        modes.add(_CACHE_MODES.get(subject.plan.kv_dtype, subject.mode))
    if FIVE_PARTS[0] in subject.graphs:
        modes.add("fp16")  # what passes between the parts
    if unknown := sorted(modes - TOLERANCES.keys()):
        raise InputError(
            f"There is no default tolerance for the mode {unknown[0]!r} of {subject.folder}, only "
            f"for {', '.join(TOLERANCES)}. Give one with --tolerance, or choose another --mode."
        )
    return max((TOLERANCES[mode] for mode in modes), key=lambda allowed: allowed.layer)


def _name(subject: Subject) -> str:
    if subject.plan is not None:
        return str(subject.folder)
    first, *others = subject.graphs.values()
    return ", ".join([str(first), *(graph.name for graph in others)])
