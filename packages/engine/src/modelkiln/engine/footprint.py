"""The memory that an engine needs at full capacity, and limits that fit this machine's."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from modelkiln.contract import progress
from modelkiln.contract.errors import LimitError
from modelkiln.contract.memory import memory_budget
from modelkiln.engine.limits import DEFAULT_CAPACITY, Limits
from modelkiln.engine.plan import KV_BYTES, PANEL, Plan
from modelkiln.engine.request import Request
from modelkiln.engine.runners.abi import PAGE_SLOTS
from modelkiln.engine.scheduler import page_count, step_rows

STATE_BYTES = 3 * 4  # for each hidden unit of a cached token: three layers' states, for EAGLE
SHARE = 0.8  # of the memory that a chosen context may take, as other programs need some too


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    cache: int
    buffers: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.buffers


@dataclass(frozen=True)
class Needs:
    """In bytes, whatever the limits."""

    weights: int
    slot: int = 0  # for each cached token
    row: int = 0  # for each row of a step
    position: int = 0  # for each token of the capacity, however many sequences there are

    @classmethod
    def of(cls, plan: Plan, weights: int, eagle_base: bool = False) -> "Needs":
        attentions = [op for op in plan.ops if op.kind == "attention"]
        slot = slot_bytes(((op.b.width, op.head_size) for op in attentions if op.b), plan.kv_dtype)
        states = eagle_base * STATE_BYTES * plan.hidden_size
        return cls(weights, slot + states, 4 * sum(plan.buffer_widths))

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def at(self, limits: Limits) -> Footprint:
        return Footprint(
            self.weights,
            self.slot * PAGE_SLOTS * page_count(limits),
            self.row * step_rows(limits) + self.position * limits.max_kv_cache_capacity,
        )


def slot_bytes(layers: Iterable[tuple[int, int]], kv_dtype: str) -> int:
    """For layers with that width of keys and size of head. See csrc/cpu/cache.h."""
    scales = 8 if kv_dtype == "int8" else 0
    return sum(
        width // size * ((size + -(-size // PANEL) * PANEL) * KV_BYTES[kv_dtype] + scales)
        for width, size in layers
    )


def choose_limits(request: Request, needs: Needs, positions: int | None, image: int) -> Limits:
    """The request's limits for a model with that many positions, if this machine can hold them."""
    limits, budget = request.limits(positions, image), memory_budget()
    if request.whole_context:
        wanted = positions or limits.max_kv_cache_capacity
        modest = _most_tokens(needs, limits, min(wanted, DEFAULT_CAPACITY), budget)
        tokens = max(_most_tokens(needs, limits, wanted, int(budget * SHARE)), modest, 1)
        limits = replace(limits, max_input_len=tokens, max_kv_cache_capacity=tokens)
        if 1 < tokens < wanted:
            progress.note(f"This machine has memory for {tokens:,} of the {wanted:,} positions.")
    check_fits(needs, limits)
    return limits


def check_fits(needs: Needs, limits: Limits) -> None:
    found, budget = needs.at(limits), memory_budget()
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in found._asdict().items())
    progress.debug(f"Memory at full capacity: {parts}, of this machine's {size_text(budget)}")
    if found.total <= budget:
        return
    batch, capacity = limits.max_batch_size, limits.max_kv_cache_capacity
    if tokens := _most_tokens(needs, limits, capacity, budget):
        remedy = f"Lower max_kv_cache_capacity from {capacity:,} to {tokens:,} or less"
        remedy += f", or max_batch_size from {batch:,}." if batch > 1 else "."
    elif batch > 1 and _most_tokens(needs, replace(limits, max_batch_size=1), capacity, budget):
        remedy = f"Lower max_batch_size from {batch:,}."
    else:
        remedy = "Quantize the model, or choose a smaller one."
    raise LimitError(
        f"The engine needs {size_text(found.total)} at full capacity ({parts}), but this machine "
        f"allows {size_text(budget)}. {remedy}"
    )


def size_text(size: int) -> str:
    unit, name = next((u for u in ((1e9, "GB"), (1e6, "MB")) if size >= u[0]), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"


def _most_tokens(needs: Needs, limits: Limits, most: int, budget: int) -> int:
    def total(tokens: int) -> int:
        return needs.at(replace(limits, max_input_len=1, max_kv_cache_capacity=tokens)).total

    return bisect_right(range(1, most + 1), budget, key=total)
