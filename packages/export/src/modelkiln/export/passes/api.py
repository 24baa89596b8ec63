"""The passes as functions of files. Without `output`, each works in place."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.contract import InputError, LimitError
from modelkiln.export.passes.report import Report, listing
from modelkiln.export.passes.sizes import CHUNK_SIZE, FEWEST_BUFFERS, MAX_BINDING_SIZE, MAX_BUFFERS

_File = str | os.PathLike[str]


def slim(
    source: _File,
    output: _File | None = None,
    *,
    inputs: _File | Mapping[str, Any] | None = None,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    skip: Sequence[str] = (),
    tolerance: float | None = None,
    compare: bool = True,
) -> Report:
    """Simplify the graph with onnxslim, and keep the result only if its outputs are the same.

    They are compared on `inputs` (arrays, or an .npz file) and on generated values for the inputs
    not given. `shapes` fixes the shape of an input, or the size of an axis, by its name. `skip`
    names onnxslim's steps to leave out. `tolerance` is relative to an output's largest value.
    """
    from modelkiln.export.passes.comparing import record_outputs
    from modelkiln.export.passes.job import open_job
    from modelkiln.export.passes.slimming import check_steps, slim_model

    if not compare and (inputs is not None or shapes or tolerance is not None):
        raise InputError("--inputs, --shape and --tolerance have no use with --no-compare.")
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"--tolerance must be 0 or more, not {tolerance}.")
    check_steps(skip)
    with open_job("slim", source, output) as job:
        before = record_outputs(job, inputs, shapes or {}) if compare else None
        changes = slim_model(job.model, skip)
        staged = job.stage_like_source()
        job.notes += before.check(staged, tolerance) if before else ["Outputs were not compared."]
        return job.publish(changes)


def merge(
    source: _File,
    output: _File | None = None,
    *,
    external: bool = False,
    chunk_size: int = CHUNK_SIZE,
) -> Report:
    """Gather the model's tensors into its graph, or else into `<graph>_data`, `_data_1`, ...

    They go in the graph if that then fits in a protobuf and in `chunk_size`, unless `external`.
    """
    from modelkiln.export.passes.job import open_job

    _require("--chunk-size", chunk_size, 1)
    with open_job("merge", source, output) as job:
        if not (job.data or external) and job.source.stat().st_size <= chunk_size:
            return job.leave_unchanged()
        job.stage(inline=not external, chunk_size=chunk_size)
        return job.publish([f"Data files: {len(job.data)} before, {len(job.staged_data)} after."])


def fix_gpu_buffers(
    source: _File,
    output: _File | None = None,
    *,
    max_buffers: int = MAX_BUFFERS,
    max_binding_size: int = MAX_BINDING_SIZE,
) -> Report:
    """Rewrite the nodes that bind too many buffers or too large a one. Results keep every bit."""
    from modelkiln.export.passes.buffers import fit_limits
    from modelkiln.export.passes.job import open_job

    _require_limits(max_buffers, max_binding_size)
    with open_job("fix-gpu-buffers", source, output) as job:
        changes, left = fit_limits(job.model, max_buffers, max_binding_size)
        if left:
            raise LimitError(
                f"{job.source} cannot be made to fit, so nothing was written. Export it with "
                "smaller shapes, or raise --max-buffers or --max-binding-size to what your "
                f"devices allow.{listing(left)}"
            )
        if not changes:
            return job.leave_unchanged()
        job.stage_like_source()
        return job.publish(changes)


def check_gpu_buffers(
    source: _File, *, max_buffers: int = MAX_BUFFERS, max_binding_size: int = MAX_BINDING_SIZE
) -> list[str]:
    """A sentence for each node and tensor that is over the limits. Reads no weights."""
    from modelkiln.export.passes.buffers import over_limits
    from modelkiln.export.passes.job import open_graph

    _require_limits(max_buffers, max_binding_size)
    return over_limits(open_graph(Path(source)), max_buffers, max_binding_size)


def _require_limits(max_buffers: int, max_binding_size: int) -> None:
    _require("--max-buffers", max_buffers, FEWEST_BUFFERS)
    _require("--max-binding-size", max_binding_size, 1)


def _require(setting: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise InputError(f"{setting} must be a whole number of at least {least}, not {value!r}.")
