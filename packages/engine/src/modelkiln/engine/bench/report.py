"""The report of `modelkiln bench`: each kind of operation, and how near it is to its limit."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from modelkiln.contract import progress
from modelkiln.contract.errors import LimitError
from modelkiln.engine.bench import measure
from modelkiln.engine.engine import Engine
from modelkiln.engine.plan import Op, Plan


@dataclass(frozen=True)
class Line:
    operation: str
    microseconds_per_token: float
    share_of_time: float
    share_of_limit: float | None  # of reading in decode, of int8 multiply-adds in prefill


@dataclass(frozen=True)
class Phase:
    tokens: int
    tokens_per_s: float
    share_of_limit: float
    operations: list[Line]


@dataclass(frozen=True)
class Report:
    runner: str
    threads: int
    mode: str
    limits: measure.Limits
    prefill: Phase
    decode: Phase
    device: str | None = None  # of a GPU runner


def run(
    engine: Engine, prefill: int | None, context: int, decode: int | None, rounds: int
) -> Report:
    """Each phase is its median round, after one to warm up."""
    plan = engine._plan
    capacity = plan.limits.max_kv_cache_capacity
    prefill = prefill or min(512, plan.limits.max_input_len, capacity - 1)
    decode = decode or max(1, min(64, capacity - context - 1))
    if context + decode >= capacity:
        raise LimitError(
            f"Decoding {decode:,} tokens after {context:,} does not fit a cache of {capacity:,}."
        )
    prefills, decodes = [], []
    with progress.stage("Timing", rounds + 2) as advance:
        for _ in range(rounds + 1):
            prefills.append(measure.profile_prefill(engine, prefill))
            decodes.append(measure.profile_decode(engine, context, decode))
            advance(1)
        limits = measure.measure_limits(engine)
    floors = (
        _prefill_floors(plan, prefill, limits),
        _decode_floors(plan, context + decode // 2, limits),
    )
    first, second = (_phase(plan, *pair) for pair in zip((prefills, decodes), floors, strict=True))
    if device := engine._library.device():
        first = _unhindered(first, partial(measure.profile_prefill, engine, prefill), rounds)
        second = _unhindered(
            second, partial(measure.profile_decode, engine, context, decode), rounds
        )
    name = device.name if device else None
    return Report(engine.runner, engine._threads, engine.mode, limits, first, second, name)


def _unhindered(phase: Phase, profile: Callable[..., measure.Profile], rounds: int) -> Phase:
    """Timing each operation makes the host wait for a device, so the rate is taken without."""
    seconds = statistics.median(profile(by_operation=False).seconds for _ in range(rounds))
    gain = phase.tokens / seconds / phase.tokens_per_s
    return replace(
        phase, tokens_per_s=gain * phase.tokens_per_s, share_of_limit=gain * phase.share_of_limit
    )


def render(report: Report) -> Iterator[str]:
    limits = report.limits
    yield f"{report.mode} engine on {report.runner}, {report.device or f'{report.threads} threads'}"
    yield (
        f"This {'device' if report.device else 'machine'} reads "
        f"{limits.read_bytes_per_s / 1e9:.1f} GB/s and does "
        f"{limits.int8_macs_per_s / 1e9:.0f} G int8 multiply-adds/s."
    )
    for name, limit, phase in (
        ("Prefill", "int8", report.prefill),
        ("Decode", "read", report.decode),
    ):
        yield ""
        yield (
            f"{name}, {phase.tokens} tokens: {phase.tokens_per_s:,.1f} tokens/s, "
            f"{phase.share_of_limit:.0%} of the {limit} limit"
        )
        yield f"  {'operation':<32}{'us/token':>10}{'of time':>10}{'of limit':>10}"
        for line in phase.operations:
            near = "" if line.share_of_limit is None else f"{line.share_of_limit:.0%}"
            yield (
                f"  {line.operation:<32}{line.microseconds_per_token:>10,.1f}"
                f"{line.share_of_time:>10.1%}{near:>10}"
            ).rstrip()


def _prefill_floors(plan: Plan, tokens: int, limits: measure.Limits) -> list[float]:
    """For each operation, the least seconds a token could take, or 0 if no limit applies."""
    floors, share = [], 1.0
    for op in plan.ops:
        share = 1 / tokens if op.kind == "select" else share  # only the last row goes on
        macs = measure.weight_count(op) if op.kind == "linear" else 0
        floors.append(share * macs / limits.int8_macs_per_s)
    return floors


def _decode_floors(plan: Plan, context: int, limits: measure.Limits) -> list[float]:
    def read(op: Op) -> int:
        if op.kind == "linear":
            return op.matrix_bytes
        return measure.cache_bytes(op, plan) * min(context, op.window or context)

    return [read(op) / limits.read_bytes_per_s for op in plan.ops]


def _phase(plan: Plan, rounds: list[measure.Profile], floors: list[float]) -> Phase:
    median = sorted(rounds[1:], key=lambda found: found.seconds)[(len(rounds) - 1) // 2]
    names = [*map(_label, plan.ops), "sampling", "Python and detokenizing"]
    times = [*median.op_seconds, median.seconds - sum(median.op_seconds)]
    taken, least = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, seconds, floor in zip(names, times, [*floors, 0, 0], strict=True):
        taken[name] += seconds / median.tokens
        least[name] += floor
    total = median.seconds / median.tokens
    lines = [
        Line(name, 1e6 * seconds, seconds / total, least[name] / seconds if least[name] else None)
        for name, seconds in sorted(taken.items(), key=lambda item: -item[1])
    ]
    return Phase(median.tokens, 1 / total, sum(floors) / total, lines)


def _label(op: Op) -> str:
    if op.kind == "hidden_in" and op.modules:  # another back end runs the whole graph here
        return op.modules[0]
    if op.kind != "linear" or op.weight is None:
        return op.kind
    kind = "gated linear" if op.gated else "linear"
    return f"{kind} {op.weight.label} {op.weight.rows}x{op.weight.columns}"
