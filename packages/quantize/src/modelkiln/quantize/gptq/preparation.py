"""Deciding each matrix's format, scales and codes, before the graph is rewritten."""

from collections import Counter
from functools import partial

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from modelkiln.contract import InputError, UnsupportedError, progress
from modelkiln.contract.manifest import hash_file
from modelkiln.quantize.blocks import Matrix, Rounded, pack
from modelkiln.quantize.channels import Link
from modelkiln.quantize.folding import apply_folds, fold_scales, useful_links
from modelkiln.quantize.gptq import budget
from modelkiln.quantize.gptq.branches import flattened
from modelkiln.quantize.gptq.data import Data, calibration_data
from modelkiln.quantize.gptq.layers import Layers
from modelkiln.quantize.gptq.sensitivity import Sensitivity
from modelkiln.quantize.gptq.solver import Blocks, Format
from modelkiln.quantize.gptq.stages import Program, cut
from modelkiln.quantize.gptq.store import code_digest, opened
from modelkiln.quantize.gptq.walk import Walk, once
from modelkiln.quantize.job import Job
from modelkiln.quantize.layers import counted
from modelkiln.quantize.modes import BLOCKS
from modelkiln.quantize.running.decoder import LOGITS

_PROBING_SHARE = 4  # one batch in so many is enough to compare formats


def prepare(job: Job) -> dict[str, float]:
    """In place of `fold_scales`, and with its result."""
    settings, sites = job.settings, job.found.sites
    linears = [site for site in sites if site.is_linear and _is_open(site.matrix)]
    if settings.target_size is not None:
        _check_target(job, settings.target_size)
    # The pool spreads the work. With more threads of its own, BLAS would add in another order.
    with threadpool_limits(1, "blas"), np.errstate(all="ignore"):
        if linears and (data := calibration_data(job)) is not None:
            calibration = _Calibration(job, data)
            if settings.target_size is not None:
                calibration.spend(settings.target_size)
            if settings.method == "gptq":
                return calibration.fit()
        elif linears:
            progress.warn(
                f"There is no calibration data for {job.name}, so its weights are rounded as by "
                f"rtn. To calibrate it, quantize it with --part {job.name} --calibration FILE."
            )
        elif settings.target_size is not None:
            raise InputError(f"{job.part.graph.name} has no linear to spend --target-size on.")
    return fold_scales(job.editor, sites, job.pool)


def _is_open(matrix: Matrix) -> bool:
    """A table that another part stores too must get the same codes there, without calibration."""
    return matrix.scheme == BLOCKS and not matrix.tied


def _free(job: Job) -> list[Matrix]:
    wide = job.settings.head_pinned and job.settings.head_bits == 8
    kept = [site.matrix for site in job.found.heads if wide]
    return [m for m in job.found.matrices if _is_open(m) and not m.pinned and m not in kept]


def _choices(job: Job) -> list[Format]:
    return budget.formats(job.settings.block_size, job.settings.is_symmetric)


def _check_target(job: Job, target: int) -> None:
    if len(job.source.chosen) > 1:
        raise InputError(
            f"--target-size is for one graph, but there are {', '.join(job.source.chosen)}. "
            "Quantize each with --part and a size of its own."
        )
    if not (free := _free(job)) and any(matrix.pinned for matrix in job.found.matrices):
        raise _nothing_free()
    _room(job, free, target)


def _nothing_free() -> InputError:
    return InputError(
        "--override leaves --target-size no weight to choose a format for. Leave one of them out."
    )


def _room(job: Job, free: list[Matrix], target: int) -> int:
    """The bytes that are left for `free`."""
    others = budget.other_bytes(job.editor.model, job.found, free)
    least = others + int(budget.sizes(free, _choices(job)).min(1).sum())
    if target < least:
        raise InputError(
            f"--target-size is {target:,} bytes, but with these options {job.part.graph.name} "
            f"needs {least:,}. Give at least that."
        )
    return target - others


class _Calibration:
    def __init__(self, job: Job, data: Data) -> None:
        self._job, self._data = job, data
        sites = [site for site in job.found.sites if site.node.op_type != "Conv"]
        model, sites = flattened(job.part.graph, job.editor.model, sites, data.feeds)
        stages = cut(model.graph, sites, _outputs(model.graph, data.language))
        self._walk = Walk(
            Program(model, job.part.graph.parent, job.settings.library), stages, job.pool
        )
        self._reached = {site.matrix for site in sites}
        self._multiplied = {site.matrix for site in sites if site.is_linear}
        self._key = [code_digest(), *map(hash_file, job.part.files), data.digest]
        self._key += [site.module for site in sites]
        if job.settings.library is not None:
            self._key.append(job.settings.library.digest)
        hidden = [m.name for m in job.found.matrices if _is_open(m) and m not in self._reached]
        if hidden and not self._multiplied:
            raise UnsupportedError(
                f"The linears of {job.part.graph.name} are all inside a Loop, a Scan or an If that "
                "no input decides, where they cannot be calibrated. Use plain --method rtn."
            )
        if hidden:
            progress.warn(
                f"Calibration does not reach {counted(len(hidden), 'weight')} in subgraphs, such "
                f"as {hidden[0]}. They are rounded as by rtn, in the mode's own format."
            )

    def spend(self, target: int) -> None:
        job, choices = self._job, _choices(self._job)
        if not (free := [matrix for matrix in _free(job) if matrix in self._reached]):
            raise _nothing_free()
        room, errors = _room(job, free, target), self._errors(free, choices)
        if not np.isfinite(errors).all():
            raise UnsupportedError(
                f"On the calibration data, the output of {job.part.graph.name} holds NaN or "
                "infinity, so formats cannot be compared. Leave --target-size out."
            )
        if job.settings.head_bits == 4:
            heads = np.array([any(s.matrix is m for s in job.found.heads) for m in free])
            errors[np.outer(heads, [form.bits != 4 for form in choices])] = np.inf
        picks = budget.choose(errors, budget.sizes(free, choices), room)
        for matrix, pick in zip(free, picks, strict=True):
            budget.set_format(matrix, choices[pick])
        for form, count in sorted(Counter(choices[pick] for pick in picks).items()):
            zeros = "" if form.symmetric else " with zero points"
            progress.note(
                f"{counted(count, 'weight')} at {form.bits} bits, in blocks of {form.block}{zeros}"
            )
        for site in job.found.heads:
            if site.matrix in free and site.matrix.bits < job.settings.head_bits:
                progress.note("--target-size gave the head 4 bits. --head-bits 8 keeps it at 8.")

    def fit(self) -> dict[str, float]:
        job = self._job
        matrices = [m for m in job.found.matrices if _is_open(m) and m in self._multiplied]
        links = self._links()
        scaled = {site.matrix for link in links for site in link.readers}
        plan = [(m.name, budget.format_of(m), m in scaled) for m in matrices]
        with opened("codes", self._key, plan) as store:
            layers = Layers(self._walk, matrices, scaled, store)
            if matrices:
                once(store, partial(layers.fit, self._data.feeds))
        for matrix in matrices:
            matrix.rounded = partial(_rounded, layers, matrix)
        folds = [(link, layers.result(link.readers[0].matrix)["columns"]) for link in links]
        return apply_folds(job.editor, folds)

    def _links(self) -> list[Link]:
        sites = self._job.found.sites
        return useful_links([s for s in sites if _is_open(s.matrix) and s.matrix in self._reached])

    def _errors(self, free: list[Matrix], choices: list[Format]) -> npt.NDArray[np.float64]:
        data, feedback = self._data, self._job.settings.method == "gptq"
        scaled = {site.matrix for link in self._links() for site in link.readers}
        sensitivity = Sensitivity(
            self._walk, free, choices, scaled, feedback=feedback, language=data.language
        )
        plan = [(matrix.name, matrix in scaled) for matrix in free]
        with opened("errors", self._key, plan, choices, feedback) as store:
            feeds = data.feeds[::_PROBING_SHARE]
            return once(store, partial(sensitivity.measure, feeds, data.probe, store))["errors"]


def _outputs(graph: ir.Graph, language: bool) -> list[ir.Value]:
    if language:
        return [value for value in graph.outputs if value.name == LOGITS]
    tensors = [value for value in graph.outputs if not isinstance(value.type, ir.SequenceType)]
    return [v for v in tensors if v.dtype is None or v.dtype.is_floating_point()] or tensors


def _rounded(layers: Layers, matrix: Matrix) -> Rounded:
    # A row's scale is known only once the next linear is measured, and changes none of its codes.
    blocks = Blocks.of(layers.result(matrix))
    with np.errstate(over="ignore"):
        scales = (blocks.scales * matrix.row_scales[:, None]).astype(np.float16)
    if not np.isfinite(scales).all():
        raise UnsupportedError(
            f"Tensor {matrix.name!r} holds values too large for {matrix.bits}-bit blocks with "
            "float16 scales. Check the checkpoint, or use the model unquantized."
        )
    zero_points = None if matrix.symmetric else blocks.zero_points
    return Rounded(pack(blocks.codes, matrix.bits), scales, zero_points)
