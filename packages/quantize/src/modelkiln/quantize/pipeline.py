"""One run, from the source's files to the output bundle."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelkiln.contract import Bundle, InputError, UnsupportedError, progress
from modelkiln.contract.bundle import graph_name
from modelkiln.contract.onnx_files import data_file, data_files, save_model, weight_bytes
from modelkiln.contract.onnx_samples import read_inputs
from modelkiln.quantize.channels import check_vectors
from modelkiln.quantize.destination import Record, staged_bundle
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.folding import fold_scales
from modelkiln.quantize.half.conversion import to_float16
from modelkiln.quantize.half.inputs import Array, Samples, check_samples
from modelkiln.quantize.half.probe import Measurement, measure
from modelkiln.quantize.half.risks import cache_inputs
from modelkiln.quantize.operators import check_operators
from modelkiln.quantize.report import Outcome, Report, count_weights, describe, skipped_weights
from modelkiln.quantize.rewrite import rewrite
from modelkiln.quantize.settings import MODES, Names, Settings
from modelkiln.quantize.sites import Survey, Tables, survey
from modelkiln.quantize.source import Part, open_source
from modelkiln.quantize.ties import find_tables, some_embeddings
from modelkiln.quantize.widening import widen_bfloat16


def run(source_path: Path, output: Path, settings: Settings, wanted: Names = None) -> Report:
    source = open_source(source_path, wanted)
    chosen = {name: source.parts[name] for name in source.chosen}
    check_operators(settings.op_block_list, (part.model for part in source.parts.values()))
    given = _given(settings.inputs, chosen.values())
    if settings.fp16_cache and not any(cache_inputs(p.model) for p in source.parts.values()):
        raise InputError(f"{source_path} has no input named past*. Leave --fp16-cache out.")
    rounds = MODES[settings.mode].bits is not None
    tables = find_tables(part.model for part in source.parts.values())
    samples = Samples(given, some_embeddings(tables))

    outcomes: dict[str, Outcome] = {}
    records: dict[str, Record] = {}
    with staged_bundle(output, source, settings.mode, records) as staged:
        for name, part in chosen.items():
            path = staged / graph_name(settings.mode, name)
            outcome = _convert(part, path, settings, tables, samples)
            outcomes[name], records[name] = outcome, outcome.record
        if len(chosen) == len(source.parts) and not any(o.had_work for o in outcomes.values()):
            skipped = (line for outcome in outcomes.values() for line in describe(outcome.skipped))
            named = next(iter(chosen.values())).graph if len(chosen) == 1 else source_path
            what = "float linear or embedding to quantize" if rounds else "float32 node to convert"
            raise UnsupportedError(
                f"{named} has no {what}. It may be quantized already."
                + "".join(f" Skipped {line}." for line in skipped)
            )
    return Report(Bundle(output), settings.mode, outcomes, source.others)


def _given(path: Path | None, parts: Iterable[Part]) -> Mapping[str, Array]:
    if path is None:
        return {}
    samples = read_inputs(path)
    check_samples(path, samples, [value for part in parts for value in part.model.graph.inputs])
    return samples


def _convert(
    part: Part, path: Path, settings: Settings, tables: Tables, samples: Samples
) -> Outcome:
    """Write `part` in the settings' mode as the graph `path`. This uses up the part's model."""
    mode, model, blocked = MODES[settings.mode], part.model, settings.op_block_list
    found, measured, converted = Survey(), Measurement(), None
    if mode.bits is not None:
        found = survey(model.graph, mode.bits, settings.head_bits, blocked, tables)
        check_vectors(model.graph, found.sites)
    if mode.half:
        measured = measure(model, samples, settings.threads)

    with ThreadPoolExecutor(settings.threads) as pool:
        editor = Editor(model)
        for name, factor in fold_scales(editor, found.sites, pool).items():
            if name in measured.peaks:
                measured.peaks[name] *= factor
        rewrite(editor, found, mode.accuracy_level, pool)
        skipped = {} if mode.bits is None else skipped_weights(model, found)
        if mode.half:
            converted = to_float16(editor, measured.peaks, blocked, settings.fp16_cache)
        widen_bfloat16(editor)
        title = f"Quantizing to {settings.mode}: {part.graph.stem}"
        with progress.stage(title, weight_bytes(model)) as advance:
            save_model(model, path, advance)
    if not (data := data_files(path)):
        data_file(path).unlink(missing_ok=True)
    size = sum(file.stat().st_size for file in (path, *data))
    weights = count_weights(found)
    return Outcome(settings, part.size, size, weights, skipped, converted, measured.gap)
