"""One timed run of a graph or an engine."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract.errors import InputError
from modelkiln.contract.manifest import MANIFEST, Manifest
from modelkiln.contract.onnx_feeds import Feed
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.operator_plan import Placed
from modelkiln.contract.providers import Tuning
from modelkiln.contract.sessions import Session
from modelkiln.engine.graphs import compiled
from modelkiln.engine.graphs.building import choose_graph
from modelkiln.engine.graphs.folders import GRAPH, LIBRARY, holds_graph, listed_path
from modelkiln.engine.graphs.inputs import make_feed
from modelkiln.engine.graphs.shapes import check_within


@dataclass(frozen=True)
class Job:
    path: Path
    given: Feed
    shapes: Mapping[str, Sequence[int]]
    so_library: Path | None = None
    mode: str | None = None
    provider: str | None = None
    runner: str | None = None
    threads: int | None = None
    runs: int = 1

    def refuse(self, subject: str, *settings: str) -> None:
        for name in settings:
            if getattr(self, name) is not None:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{self.path} is {subject}, to which {flag} does not apply.")


@dataclass
class Result:
    job: Job
    runner: str
    library: Path | None
    feed: Feed
    load_seconds: float
    placement: list[Placed] = field(default_factory=list)
    segments: int = 0
    shares: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # as in a Session
    outputs: dict[str, Any] = field(default_factory=dict)
    run_seconds: list[float] = field(default_factory=list)
    function_seconds: dict[str, float] = field(default_factory=dict)  # in the last run

    def time(self, run: Callable[[], dict[str, Any]]) -> None:
        for _ in range(self.job.runs):
            self.function_seconds.clear()
            start = time.perf_counter()
            self.outputs = run()
            self.run_seconds.append(time.perf_counter() - start)


def execute(job: Job) -> Result:
    manifest = Manifest.read(job.path) if (job.path / MANIFEST).is_file() else None
    if manifest is None or manifest.kind != "engine":
        job.refuse("no native engine", "runner")
        path = choose_graph(job.path, job.mode)
        return _run_graph(job, path, job.so_library, job.provider, Tuning())
    job.refuse("an engine, which holds one graph", "mode")
    if not holds_graph(manifest):
        return _run_decoder(job, manifest)
    job.refuse("no native engine", "runner")
    for name in manifest.files:
        manifest.check_content(job.path, name)
    library = job.so_library
    if library is None and LIBRARY in manifest.options:
        library = listed_path(job.path, manifest, LIBRARY)
    provider = compiled.provider_for(job.path, manifest, job.provider or None)
    path = listed_path(job.path, manifest, GRAPH)
    with compiled.reused(job.path, manifest, provider) as tuning:
        return _run_graph(job, path, library, str(provider), tuning)


def _run_graph(
    job: Job, path: Path, library: Path | None, provider: str | None, tuning: Tuning
) -> Result:
    graph = load_model(path, skim=True).graph
    feed = make_feed(graph, job.given, job.shapes)
    check_within(feed, tuning.shapes)
    loaded = None if library is None else OperatorLibrary.load(library)
    start = time.perf_counter()
    source: Path | ir.Model = path
    if loaded is not None and (replaced := feed.keys() & graph.initializers.keys()):
        source = load_model(path)  # a divided graph takes an input's default for a constant
        for name in replaced:
            del source.graph.initializers[name]
    session = Session(source, loaded, job.threads, provider, name=str(path), tuning=tuning)
    compiled.warn_of_the_cpu(session)
    runner, seconds = f"onnxruntime ({session.provider})", time.perf_counter() - start
    result = Result(job, runner, library, feed, seconds, session.placement, session.segments)
    result.shares = session.shares
    names = [port.name for port in session.get_outputs()]

    def run() -> dict[str, Any]:
        outputs = session.run(names, feed, seconds=result.function_seconds)
        return dict(zip(names, outputs, strict=True))

    result.time(run)
    return result


def _run_decoder(job: Job, manifest: Manifest) -> Result:
    from modelkiln.engine.engine import Engine
    from modelkiln.engine.fallback.scheduler import GraphScheduler

    if job.so_library is not None:
        raise InputError(
            f"{job.path} is a decoder's engine, which takes its library when it is built. "
            "Give --so-library to `modelkiln build`."
        )
    axes = ir.Shape(["batch_size", "sequence_length"])
    inputs = [
        ir.Value(name=name, type=ir.TensorType(ir.DataType.INT64), shape=axes)
        for name in ("input_ids", "attention_mask")
    ]
    feed = make_feed(ir.Graph(inputs, [], nodes=[]), job.given, job.shapes)
    ids, mask = feed["input_ids"], feed["attention_mask"]
    if not len(ids) or mask.shape != ids.shape or not mask.all():
        raise InputError(
            "A decoder's engine takes one or more rows of input_ids without padding, so "
            "attention_mask must be ones of the same shape. Run padded rows one at a time."
        )
    start = time.perf_counter()
    with Engine.load(job.path, job.threads, job.runner, provider=job.provider) as engine:
        result = Result(job, engine.runner, None, feed, time.perf_counter() - start)
        if isinstance(scheduler := engine._scheduler, GraphScheduler):
            session = scheduler.decoder.session
            result.placement, result.segments = session.placement, session.segments
            result.shares = session.shares
            if LIBRARY in manifest.options:
                result.library = listed_path(job.path, manifest, LIBRARY)
        result.time(lambda: {"logits": np.stack([engine.logits(row) for row in ids.tolist()])})
    return result
