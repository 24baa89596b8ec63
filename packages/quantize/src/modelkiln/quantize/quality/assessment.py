"""--eval, --max-kl and --min-sqnr: each written graph against its source."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from modelkiln.contract import InputError, LimitError
from modelkiln.contract.bundle import EMBEDDING, graph_name
from modelkiln.contract.manifest import hash_json
from modelkiln.contract.providers import runtime
from modelkiln.quantize.quality import language
from modelkiln.quantize.quality.findings import Quality
from modelkiln.quantize.quality.language import Windows
from modelkiln.quantize.quality.page import write_page
from modelkiln.quantize.quality.signals import compare_outputs, trace_layers, traced_values
from modelkiln.quantize.report import Outcome, page_of
from modelkiln.quantize.running.decoder import Decoder, is_decoder, read_config
from modelkiln.quantize.running.samples import Runs, made_up_runs, read_runs
from modelkiln.quantize.running.sessions import Session
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.source import Source

_TRACED_RUNS, _TRACED_TOKENS = 4, 128

_sampled: dict[str, Windows] = {}  # of the latest source, so that its modes share the work


def check(source: Source, settings: Settings) -> None:
    """Refuse, before any work, data that does not suit the model and a limit that cannot apply."""
    runtime()
    names = ", ".join(source.parts[part].graph.name for part in source.chosen)
    if settings.max_kl is not None and not any(_is_language(source, p) for p in source.chosen):
        raise InputError(
            f"--max-kl is for language models, and {names} predicts no next token. Use --min-sqnr."
        )
    if not any(_has_floats(source, part) for part in source.chosen):
        raise InputError(
            f"{names} has no float output, so its error cannot be measured. "
            "Leave out --eval and --min-sqnr."
        )
    _data(source, settings)


def assess(
    staged: Path, source: Source, settings: Settings, outcomes: Mapping[str, Outcome]
) -> dict[str, Outcome]:
    """Add the findings to each outcome, and write its page. Raises if a limit is passed."""
    assessed = dict(outcomes)
    written = {part: staged / graph_name(settings.mode, part) for part in outcomes}
    for part, data in _data(source, settings).items():
        if isinstance(data, Runs):
            quality = _of_signals(source, part, written[part], settings, outcomes[part], data)
        else:
            quality = _of_language(source, part, written, settings, outcomes[part], data)
        _enforce(written[part].name, quality, settings)
        assessed[part] = replace(outcomes[part], quality=quality)
        write_page(page_of(written[part]), written[part].name, assessed[part])
    return assessed


def _data(source: Source, settings: Settings) -> dict[str, Runs | Windows | None]:
    """For each part that can be measured. None is text that the model is to write."""
    found: dict[str, Runs | Windows | None] = {}
    parts, refusals = [part for part in source.chosen if _has_floats(source, part)], []
    for part in parts:
        graph, speaks = source.parts[part].model.graph, _is_language(source, part)
        if settings.eval_file is not None:
            read = language.read_windows if speaks else read_runs
            try:
                found[part] = read(settings.eval_file, graph, source.folder)
                continue
            except InputError as error:  # it may be for another part, as text or images are
                refusals.append(error)
                if len(refusals) == len(parts):
                    raise refusals[0] from None
        if speaks:
            language.check_can_sample(graph)
            found[part] = None
        elif settings.calibration is not None and len(parts) == 1:
            runs = read_runs(settings.calibration, graph, source.folder)
            found[part] = replace(runs, description=f"the calibration data, {runs.description}")
        else:
            found[part] = made_up_runs(graph, source.folder)
    return found


def _of_signals(
    source: Source, part: str, written: Path, settings: Settings, outcome: Outcome, runs: Runs
) -> Quality:
    threads, library, original = settings.threads, settings.library, source.parts[part]
    traced = traced_values(original.model.graph, outcome.layers)
    exact = Session(original.graph, threads, [*traced, *filter(None, traced.values())], library)
    scores = compare_outputs(exact, Session(written, threads, (), library), runs)
    opened = Session(written, threads, traced, library)
    some = replace(runs, items=runs.items[:: math.ceil(len(runs) / _TRACED_RUNS)])
    feeds = ((feed, opened.typed(feed)) for feed in some)
    return Quality(scores, trace_layers(exact, opened, feeds, outcome.layers, traced))


def _of_language(
    source: Source,
    part: str,
    written: Mapping[str, Path],
    settings: Settings,
    outcome: Outcome,
    windows: Windows | None,
) -> Quality:
    threads, library, original = settings.threads, settings.library, source.parts[part]
    table = source.parts[EMBEDDING].graph if EMBEDDING in source.parts else None
    traced = traced_values(original.model.graph, outcome.layers)
    exposed = [*traced, *filter(None, traced.values())]
    exact = Decoder(original.graph, threads, table, exposed, library, source.folder)
    if windows is None:
        if (key := hash_json([source.digest, part, read_config(source.folder)])) not in _sampled:
            _sampled.clear()
            _sampled[key] = language.sampled_windows(exact, source.folder)
        windows = _sampled[key]
    table = written.get(EMBEDDING, table)
    rounded = Decoder(written[part], threads, table, (), library, source.folder)
    scores = language.compare_predictions(exact, rounded, windows)
    rounded = Decoder(written[part], threads, table, traced, library, source.folder)
    ids = exact.fitted(windows.ids[0], _TRACED_TOKENS)
    feeds = [(exact.feed(ids), rounded.feed(ids))]
    trace = trace_layers(exact.session, rounded.session, feeds, outcome.layers, traced)
    return Quality(scores, trace)


def _enforce(name: str, quality: Quality, settings: Settings) -> None:
    scores, most, least = quality.scores, settings.max_kl, settings.min_sqnr
    if most is not None and scores.kl is not None and not scores.kl <= most:
        failure = f"a KL divergence of {scores.kl:.4g}, over --max-kl {most:g}"
    elif least is not None and not scores.sqnr >= least:
        failure = f"an SQNR of {scores.sqnr:.1f} dB, under --min-sqnr {least:g}"
    else:
        return
    usual = "Choose more bits, or run with --eval alone to see which layers to --override."
    raise LimitError(
        f"{name} has {failure}, on {scores.data}. Nothing was written. "
        + next((f"{advice}." for advice in quality.advice()), usual)
    )


def _is_language(source: Source, part: str) -> bool:
    graph = source.parts[part].model.graph
    embedded = any(value.name == "inputs_embeds" for value in graph.inputs)
    return is_decoder(graph, source.folder) and (EMBEDDING in source.parts or not embedded)


def _has_floats(source: Source, part: str) -> bool:
    outputs = source.parts[part].model.graph.outputs
    return any(value.dtype is None or value.dtype.is_floating_point() for value in outputs)
