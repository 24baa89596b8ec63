"""One run, from the source's files to the output."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from modelkiln.contract import Bundle, InputError, UnsupportedError, progress
from modelkiln.contract.bundle import graph_name
from modelkiln.contract.onnx_damage import reading_weights
from modelkiln.contract.onnx_feeds import read_inputs
from modelkiln.contract.onnx_files import data_file, data_files, save_model, weight_bytes
from modelkiln.quantize import dynamic
from modelkiln.quantize.channels import check_vectors
from modelkiln.quantize.destination import Record, staged_bundle
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.files import plan_files, staged_files
from modelkiln.quantize.floats import skipped_weights
from modelkiln.quantize.folding import fold_scales
from modelkiln.quantize.formats import check_overrides, choose_formats
from modelkiln.quantize.fused import quantize_fused
from modelkiln.quantize.half.conversion import to_float16
from modelkiln.quantize.half.inputs import Array, Samples, check_samples
from modelkiln.quantize.half.probe import Measurement, measure
from modelkiln.quantize.half.risks import cache_inputs
from modelkiln.quantize.job import Job
from modelkiln.quantize.modes import DYNAMIC, MODES, OVERRIDES, STATIC
from modelkiln.quantize.operators import check_operators
from modelkiln.quantize.opsets import with_opset, with_usable_opset
from modelkiln.quantize.options import Names
from modelkiln.quantize.overrides import kept_float
from modelkiln.quantize.report import Outcome, Report, describe
from modelkiln.quantize.rewrite import rewrite
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.source import Part, Source, open_part, open_source
from modelkiln.quantize.ties import find_tables, some_embeddings
from modelkiln.quantize.widening import store_halved, widen_bfloat16


def run(source_path: Path, output: Path, settings: Settings, wanted: Names = None) -> Report:
    return run_modes(source_path, output, [settings], wanted)[0]


def run_modes(
    source_path: Path,
    output: Path,
    modes: Sequence[Settings],
    wanted: Names = None,
    flat: bool = False,
) -> list[Report]:
    """Write every mode or none. `flat` puts loose files in the folder `output`."""
    source = open_source(source_path, wanted)
    for settings in modes:
        _check(source_path, source, settings)
    files = plan_files(output, source, [settings.mode for settings in modes], flat)
    inputs = next((settings.inputs for settings in modes if settings.inputs), None)
    given = _given(inputs, (source.parts[name] for name in source.chosen))
    tables = find_tables(part.model for part in source.parts.values())
    samples = Samples(given, some_embeddings(tables))

    def convert(settings: Settings, name: str, staged: Path, pool: Executor) -> Outcome:
        # The last mode uses up the source's own model, unless that is still to be compared with.
        part = source.parts[name]
        if settings is not modes[-1] or settings.evaluate:
            part = open_part(part.graph)
        if _is_dynamic(settings):
            part = replace(part, model=with_opset(part.model, dynamic.OPSET, part.graph))
        part = replace(part, model=with_usable_opset(part.model, part.graph))
        job = Job(settings, source, name, part, tables, samples, pool, Editor(part.model))
        with reading_weights(part.graph):
            return _convert(job, staged / graph_name(settings.mode, name))

    done: dict[str, dict[str, Outcome]] = {}
    records: dict[str, dict[str, Record]] = {settings.mode: {} for settings in modes}
    staging = staged_files(files, source) if files else staged_bundle(output, source, records)
    with staging as staged, ThreadPoolExecutor(modes[0].threads) as pool:
        for settings in modes:
            outcomes = {name: convert(settings, name, staged, pool) for name in source.chosen}
            _check_work(source_path, source, settings, outcomes)
            if settings.evaluate:
                from modelkiln.quantize.quality.assessment import assess

                outcomes = assess(staged, source, settings, outcomes)
            done[settings.mode] = outcomes
            records[settings.mode] |= {name: outcome.record for name, outcome in outcomes.items()}
    for name, graphs in files.written.items() if files else ():
        for mode, graph in graphs.items():
            done[mode][name] = replace(done[mode][name], bytes_after=_size(graph))
    return [Report(files or Bundle(output), mode, done[mode], source.others) for mode in done]


def _check(path: Path, source: Source, settings: Settings) -> None:
    """Refuse what can be refused before any work."""
    models = [part.model for part in source.parts.values()]
    check_operators(settings.op_block_list, models)
    check_overrides((source.parts[name].model.graph for name in source.chosen), settings)
    if settings.fp16_cache and not any(map(cache_inputs, models)):
        raise InputError(f"{path} has no input named past*. Leave --fp16-cache out.")
    _ = settings.library  # loads it
    if settings.evaluate:
        from modelkiln.quantize.quality.assessment import check

        check(source, settings)


def _check_work(
    path: Path, source: Source, settings: Settings, done: Mapping[str, Outcome]
) -> None:
    if len(done) < len(source.parts) or any(outcome.had_work for outcome in done.values()):
        return
    skipped = (line for outcome in done.values() for line in describe(outcome.skipped))
    named = source.parts[source.chosen[0]].graph if len(done) == 1 else path
    rounds = MODES[settings.mode].scheme is not None
    what = "float linear or embedding to quantize" if rounds else "float32 node to convert"
    raise UnsupportedError(
        f"{named} has no {what}. It may be quantized already."
        + "".join(f" Skipped {line}." for line in skipped)
    )


def _given(path: Path | None, parts: Iterable[Part]) -> Mapping[str, Array]:
    if path is None:
        return {}
    samples = read_inputs(path)
    check_samples(path, samples, [value for part in parts for value in part.model.graph.inputs])
    return samples


def _is_dynamic(settings: Settings) -> bool:
    modes = (MODES[settings.mode], *(OVERRIDES[name] for _, name in settings.overrides))
    return any(mode.scheme == DYNAMIC for mode in modes)


def _convert(job: Job, path: Path) -> Outcome:
    """Write the job's part as the graph `path`."""
    settings = job.settings
    if settings.overrides:
        job.kept = kept_float(settings.overrides, job.editor.model.graph)
    if MODES[settings.mode].scheme == STATIC:
        from modelkiln.quantize.static import quantize_static

        job.static = quantize_static(job)
    else:
        _convert_weights(job)
    widen_bfloat16(job.editor)
    title = f"Quantizing to {settings.mode}: {job.part.graph.stem}"
    with progress.stage(title, weight_bytes(job.editor.model)) as advance:
        save_model(job.editor.model, path, advance)
    if not data_files(path):
        data_file(path).unlink(missing_ok=True)
    if (target := settings.target_size) is not None and (size := _size(path)) > target:
        raise UnsupportedError(
            f"{path.name} came to {size:,} bytes, over --target-size {target:,}. "
            f"Ask for {target - 2 * (size - target):,} bytes."
        )
    if settings.library is not None:
        from modelkiln.contract.sessions import Session

        session = Session(path, settings.library, settings.threads, name=path.name)
        if session.whole is None:  # otherwise it has warned that no node matches
            progress.note(session.summary())
    if advice := dynamic.advice(job.found.matrices, settings):
        progress.warn(f"{path.name}: {advice}")
    return Outcome.of(job, _size(path))


def _convert_weights(job: Job) -> None:
    settings, editor, model = job.settings, job.editor, job.editor.model
    mode, measured = MODES[settings.mode], Measurement()
    job.found = found = choose_formats(model.graph, settings, job.tables)
    if mode.scheme is not None or found.sites:
        check_vectors(model.graph, found.sites)
    if mode.half:
        measured = measure(model, job.samples, settings.threads, settings.library)
    if settings.calibrates_blocks:
        from modelkiln.quantize.gptq import prepare

        growth = prepare(job)
    else:
        growth = fold_scales(editor, found.sites, job.pool)
    for name in growth.keys() & measured.peaks.keys():
        measured.peaks[name] *= growth[name]
    if mode.scheme == DYNAMIC:
        job.fused = quantize_fused(editor, settings, job.kept)
    rewrite(editor, found, settings.level, job.pool)
    store_halved(editor, found.halved)
    if mode.scheme is not None:
        job.skipped = skipped_weights(model, found)
    if mode.half:
        blocked, cache = settings.op_block_list, settings.fp16_cache
        job.converted = to_float16(editor, measured.peaks, blocked, cache, job.kept)
        job.gap = measured.gap


def _size(graph: Path) -> int:
    return sum(file.stat().st_size for file in (graph, *data_files(graph)))
