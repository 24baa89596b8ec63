"""Running a graph in onnxruntime before and after a pass, and comparing its outputs."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import InputError, ToolError, UnsupportedError, progress
from modelkiln.contract.cpu import cpu_budget
from modelkiln.contract.onnx_feeds import Feed, read_inputs
from modelkiln.contract.onnx_files import load_model, save_model
from modelkiln.contract.onnx_samples import Sampler
from modelkiln.contract.providers import CPU, FATAL, runtime
from modelkiln.contract.textfiles import utf8_path
from modelkiln.export.passes.job import Job
from modelkiln.export.passes.trials import TRIALS, attempts

_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2
_REMEDY = "Nothing was written. Leave out the step at fault, as in --skip shape_inference."

_Outputs = dict[str, list[npt.NDArray[Any]]]


@dataclass(frozen=True)
class Recording:
    runs: list[tuple[Feed, _Outputs]]
    refused: int  # trials that the graph did not accept
    half: bool  # whether it computes in float16, whatever the types of its outputs

    def check(self, graph: Path, tolerance: float | None) -> list[str]:
        """Raise unless `graph` gives the same outputs. Returns what was compared."""
        with progress.stage("Running the result"):
            try:
                session = _open(graph)
                results = [_run(session, feed) for feed, _ in self.runs]
            except Exception as error:  # onnxruntime's errors share no other base
                raise ToolError(f"The slimmed graph does not run: {error}\n{_REMEDY}") from error
        worst = 0.0
        for (feed, before), after in zip(self.runs, results, strict=True):
            if list(before) != list(after):
                raise ToolError(f"Slimming changed the outputs to {', '.join(after)}. {_REMEDY}")
            for name, old in before.items():
                half = self.half or any(array.dtype == np.float16 for array in old)
                allowed = (
                    (_HALF_TOLERANCE if half else _TOLERANCE) if tolerance is None else tolerance
                )
                difference = _difference(old, after[name])
                if difference > allowed:
                    raise ToolError(
                        f"Slimming changed output {name!r} by {difference:.2g} of its largest "
                        f"value, more than {allowed:g}, on inputs {_shapes(feed)}. {_REMEDY}"
                    )
                worst = max(worst, difference)
        outcome = f"differ by at most {worst:.1e}" if worst else "are identical"
        refused = f" The graph refused {self.refused} more." if self.refused else ""
        return [f"Outputs {outcome}; sets of inputs compared: {len(self.runs)}.{refused}"]


def record_outputs(
    job: Job,
    inputs: str | os.PathLike[str] | Mapping[str, Any] | None,
    shapes: Mapping[str, int | Sequence[int]],
) -> Recording:
    sampler = Sampler(job.model.graph, _given(inputs, job.model.graph), shapes)
    runtime()  # its absence is no fault of the graph's
    with progress.stage("Running the original"):
        source = job.source
        if any(file.is_symlink() for file in job.data):
            # onnxruntime follows no link out of a model's folder.
            source = job.scratch / "original" / source.name
            save_model(load_model(job.source, skim=True), source)
        try:
            session = _open(source)
        except Exception as error:
            raise UnsupportedError(
                f"onnxruntime cannot load {job.source}: {error}\n"
                "--no-compare slims it without comparing outputs."
            ) from error
        runs, failures, refused = _run_trials(session, sampler)
    if not runs:
        raise InputError(
            f"{job.source} gives nothing to compare on inputs {failures[0]}\n"
            "Give it inputs with --inputs F.npz, or their shapes with --shape."
        )
    half = any(map(_rounds_to_half, job.model.graph.all_nodes()))
    return Recording(runs, refused, half)


def _run_trials(
    session: Any, sampler: Sampler
) -> tuple[list[tuple[Feed, _Outputs]], list[str], int]:
    """Each trial's first attempt that runs, why the others failed, and how many trials had none."""
    runs, failures, outcomes = [], [], dict[str, bool]()

    def accepted(feed: Feed) -> bool:
        if (key := _identity(feed)) not in outcomes:
            try:
                runs.append((feed, _informative(_run(session, feed))))
                outcomes[key] = True
            except Exception as error:
                failures.append(f"{_shapes(feed)}: {error}")
                outcomes[key] = False
        return outcomes[key]

    refused = sum(not any(map(accepted, map(sampler.feed, attempts(trial)))) for trial in TRIALS)
    return runs, failures, refused


def _rounds_to_half(node: ir.Node) -> bool:
    """Widening a float16 weight is exact, so that does not count."""
    if node.op_type == "Cast":
        return node.attributes.get_int("to") == ir.DataType.FLOAT16
    return any(value is not None and value.dtype == ir.DataType.FLOAT16 for value in node.inputs)


def _open(graph: Path) -> Any:
    """A session that runs the graph as it is written, and so keeps no second copy of a weight."""
    options = runtime().SessionOptions()
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = cpu_budget()
    options.log_severity_level = FATAL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return runtime().InferenceSession(utf8_path(graph), options, providers=[CPU])


def _run(session: Any, feed: Feed) -> _Outputs:
    names = [output.name for output in session.get_outputs()]
    return {n: list(_arrays(r)) for n, r in zip(names, session.run(None, feed), strict=True)}


def _arrays(result: object) -> Iterator[npt.NDArray[Any]]:
    """An output may be a sequence, a map or an empty optional."""
    if isinstance(result, dict):
        result = [np.array(list(result)), np.array(list(result.values()))]
    if isinstance(result, list):
        yield from (array for item in result for array in _arrays(item))
    elif result is not None:
        yield np.asarray(result)


def _informative(outputs: _Outputs) -> _Outputs:
    for name, arrays in outputs.items():
        if any(a.dtype.kind == "f" and a.size and np.isnan(a).all() for a in arrays):
            raise ValueError(f"output {name!r} is all NaN.")
    return outputs


def _difference(before: list[npt.NDArray[Any]], after: list[npt.NDArray[Any]]) -> float:
    """Relative to the largest value. Infinite where shapes, integers, NaNs or infinities differ."""
    if [(a.shape, a.dtype) for a in before] != [(a.shape, a.dtype) for a in after]:
        return math.inf
    worst = 0.0
    for old, new in zip(before, after, strict=True):
        if np.array_equal(old, new):
            continue
        if old.dtype.kind != "f":
            return math.inf
        # A mask's lowest value, like an infinity, would hide every other difference.
        ordinary = np.abs(old) < np.finfo(old.dtype).max / 2
        if not np.array_equal(old[~ordinary], new[~ordinary], equal_nan=True):
            return math.inf
        old, new = old[ordinary].astype(np.float64), new[ordinary]
        gap = float(np.abs(old - new).max(initial=0)) / float(np.abs(old).max(initial=1e-30))
        worst = max(worst, math.inf if math.isnan(gap) else gap)
    return worst


def _given(inputs: str | os.PathLike[str] | Mapping[str, Any] | None, graph: ir.Graph) -> Feed:
    if inputs is None or isinstance(inputs, Mapping):
        given = {name: np.asarray(array) for name, array in (inputs or {}).items()}
    else:
        given = read_inputs(Path(inputs))
    for value in graph.inputs:
        if not (value.name in given or isinstance(value.type, ir.TensorType)):
            raise UnsupportedError(
                f"Input {value.name!r} is not a tensor, so outputs cannot be compared. "
                "Use --no-compare."
            )
    return given


def _shapes(feed: Feed) -> str:
    listed = [f"{name} {list(array.shape)}" for name, array in feed.items()]
    return ", ".join(listed[:5] + ["..."] * (len(listed) > 5)) or "(none)"


def _identity(feed: Feed) -> str:
    """Equal for two feeds that would test the same thing."""
    return str([a.tolist() if a.size <= 3 else a.shape for a in feed.values()])
