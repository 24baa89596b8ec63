"""What the machine can do, what a token asks of it, and where an engine's time goes."""

import random
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

from modelkiln.engine.engine import Engine
from modelkiln.engine.plan import KV_BYTES, Op, Plan, linear_bytes
from modelkiln.engine.runners.choice import load_runner


@dataclass(frozen=True)
class Limits:
    read_bytes_per_s: float
    int8_macs_per_s: float


@dataclass(frozen=True)
class Workload:
    weight_bytes: int  # of every matrix, scales included; a tied table counts once
    decode_bytes: int  # of the matrices that a step reads
    prefill_macs: int  # for each token, in the linears that every row of a prompt goes through
    cache_bytes_per_token: int


@dataclass(frozen=True)
class Overhead:
    step_s: float
    outside_s: float  # the part in Python, sampling and detokenizing


@dataclass(frozen=True)
class Profile:
    tokens: int
    seconds: float
    op_seconds: list[float]  # for each operation of the plan, and last for sampling


def measure_limits(engine: Engine) -> Limits:
    """Of the engine's GPU. Or else with its threads, on the best CPU tier whichever it uses."""
    runner = engine._library if engine._library.on_gpu else load_runner("auto")
    return Limits(*runner.measure_limits(engine._threads))


def weight_count(op: Op) -> int:
    return op.weight.rows * op.weight.columns if op.weight and op.modules else 0


def cache_bytes(op: Op, plan: Plan) -> int:
    """For each token."""
    if op.kind != "attention" or op.b is None:
        return 0
    scales = 8 * op.b.width // op.head_size if plan.kv_dtype == "int8" else 0
    return 2 * op.b.width * KV_BYTES[plan.kv_dtype] + scales


def workload(engine: Engine) -> Workload:
    plan = engine._plan
    for_all = takewhile(lambda op: op.kind != "select", plan.ops)
    return Workload(
        weight_bytes=sum({op.weight: op.matrix_bytes for op in plan.ops}.values()),
        decode_bytes=linear_bytes(plan.ops),
        prefill_macs=sum(weight_count(op) for op in for_all if op.kind == "linear"),
        cache_bytes_per_token=sum(cache_bytes(op, plan) for op in plan.ops),
    )


def profile_prefill(engine: Engine, tokens: int, *, by_operation: bool = True) -> Profile:
    stream = engine.stream(_random_prompt(engine, tokens), max_tokens=1)
    with _collecting(engine, by_operation) as seconds:
        start = time.perf_counter()
        next(stream)
        return Profile(tokens, time.perf_counter() - start, list(seconds))


def profile_decode(
    engine: Engine, context: int, tokens: int, *, by_operation: bool = True
) -> Profile:
    """Samples with top-p, the dearest of the usual settings."""
    prompt = _random_prompt(engine, context)
    stream = engine.stream(
        prompt, max_tokens=tokens + 1, temperature=0.8, top_p=0.9, ignore_eos=True
    )
    next(stream)
    with _collecting(engine, by_operation) as seconds:
        start = time.perf_counter()
        count = sum(1 for _ in stream)
        return Profile(count, time.perf_counter() - start, list(seconds))


def measure_overhead(engine: Engine, tokens: int = 64) -> Overhead:
    found = profile_decode(engine, 16, tokens)
    outside = found.seconds - sum(found.op_seconds[:-1])
    return Overhead(found.seconds / found.tokens, outside / found.tokens)


def _random_prompt(engine: Engine, tokens: int) -> list[int]:
    return random.choices(range(engine._plan.logits.width), k=tokens)


@contextmanager
def _collecting(engine: Engine, by_operation: bool) -> Iterator["array[float]"]:
    seconds = array("d", [0]) * (len(engine._plan.ops) + 1)
    engine._scheduler.seconds = seconds if by_operation else None
    try:
        yield seconds
    finally:
        engine._scheduler.seconds = None
