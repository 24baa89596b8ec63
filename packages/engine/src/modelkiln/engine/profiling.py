"""A Chrome trace of an engine's steps, for Perfetto or chrome://tracing."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.contract import progress
from modelkiln.contract.errors import OutputError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine.descriptions import label
from modelkiln.engine.plan import Op
from modelkiln.engine.request import ONNXRUNTIME

if TYPE_CHECKING:
    from modelkiln.engine.engine import Engine

Event = dict[str, Any]

_HEAD = '{"otherData": {"writer": "modelkiln"'
_MOST_EVENTS = 1_000_000  # about 200 MB, near what the viewers can open


def check_destination(path: Path | None) -> None:
    """Only an earlier trace is replaced."""
    if path is None or not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_HEAD)) in (b"", _HEAD.encode()):
                return
    raise OutputError(f"{path} exists, and is no trace of modelkiln's. Choose another name.")


@contextmanager
def traced(engine: "Engine", path: Path | None) -> Iterator[None]:
    """Write the steps that the block runs to `path`, unless that is None."""
    if path is None:
        yield
        return
    from modelkiln.contract.output import staged_file

    check_destination(path)
    scheduler: Any = engine._scheduler
    options = Manifest.read(engine._folder, "engine").options
    in_graph = options.get("backend") == ONNXRUNTIME
    parts = [_part(index, op) for index, op in enumerate(engine._plan.ops)]
    parts = [{"name": ONNXRUNTIME, "cat": "graph"}] if in_graph else parts
    parts.append({"name": "sampling", "cat": "sampling"})
    steps: list[tuple[float, float, int, Sequence[float]]] = []
    nodes: list[Event] = []
    by_node = in_graph and options.get("profiling_detailed")
    with staged_file(path) as staged:
        origin = time.perf_counter()
        with _node_events(scheduler, origin, nodes) if by_node else nullcontext():
            scheduler.observe = lambda *step: steps.append(step)
            try:
                yield
            finally:
                scheduler.observe = None
        about = {"writer": "modelkiln", "mode": engine.mode, "runner": engine.runner}
        with staged.open("w", encoding="utf-8") as file:
            file.write(f'{{"otherData": {json.dumps(about)}, "traceEvents": [')
            for index, event in enumerate((*_events(steps, parts, origin), *nodes)):
                file.write(("," if index else "") + "\n" + json.dumps(event))
            file.write("\n]}\n")
    progress.note(f"Wrote a trace of {len(steps):,} steps to {path}")


def _part(index: int, op: Op) -> Event:
    details = {"operation": index, "modules": op.modules, "nodes": op.nodes}
    return {
        "name": label(op),
        "cat": op.kind,
        "args": {k: v for k, v in details.items() if v != ()},
    }


def _events(
    steps: list[tuple[float, float, int, Sequence[float]]], parts: list[Event], origin: float
) -> Iterator[Event]:
    """A runner gives each operation's duration, so they are laid end to end within their step."""
    detailed = _MOST_EVENTS // len(parts)
    if len(steps) > detailed:
        progress.warn(f"The trace shows the operations of only its first {detailed:,} steps.")
    for number, (start, end, rows, seconds) in enumerate(steps):
        at = start - origin
        step = {"name": "step", "cat": "step", "args": {"step": number, "rows": rows}}
        yield step | _span(at, end - start)
        for part, took in zip(parts, seconds, strict=True) if number < detailed else ():
            if took > 0:
                yield part | _span(at, took)
                at += took


def _span(start: float, seconds: float, thread: int = 0) -> Event:
    begin, end = (round(at * 1e9) for at in (start, start + seconds))  # so that none overlap
    return {"ph": "X", "ts": begin / 1e3, "dur": (end - begin) / 1e3, "pid": 0, "tid": thread}


@contextmanager
def _node_events(scheduler: Any, origin: float, events: list[Event]) -> Iterator[None]:
    """Adds what onnxruntime's own profiler sees, on a track of its own."""
    if scheduler.decoder.session.whole is None:
        progress.warn("With an operator library, the trace has steps but no nodes.")
        yield
        return
    with tempfile.TemporaryDirectory() as folder:

        def configure(options: Any) -> None:
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/nodes"

        scheduler.reopen(configure)
        session = scheduler.decoder.session.whole
        age = time.time() - session.get_profiling_start_time_ns() / 1e9
        start = time.perf_counter() - age - origin
        try:
            yield
        finally:
            found = json.loads(Path(session.end_profiling()).read_bytes())
    for event in found:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            name, kind = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            part = {"name": kind, "cat": "node", "args": {"nodes": [name]}}
            events.append(part | _span(start + event["ts"] / 1e6, event["dur"] / 1e6, thread=1))
