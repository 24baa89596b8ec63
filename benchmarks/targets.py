"""The project's performance targets, and whether a set of results meets them."""

import operator
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.method import (
    CALIBRATED_MODELS,
    LLAMA,
    LLAMA_IQ4,
    LLAMA_NO_FLASH,
    LONG,
    OURS,
    OURS_GPTQ,
    OURS_SIZED,
    PEERS,
    PREFILL,
    SEQUENCES,
)
from benchmarks.results import Block, Results

MEMORY_ALLOWANCE = 150e6  # bytes, beyond the weights and the cache in use
CONVERT_MEMORY = 1.5e9

# Our file, llama.cpp's, and how their KL divergences must compare at no more bytes of which kind.
_QUANTIZERS = (
    ("", OURS, LLAMA, "≤", 0.9, "weight"),
    (", gptq", OURS_GPTQ, LLAMA, "≤", 0.5, "weight"),
    (", gptq with a target size", OURS_SIZED, LLAMA_IQ4, "<", 1.0, "file"),
)

_COMPARE: dict[str, Callable[[float, float], bool]] = {
    "≥": operator.ge,
    "≤": operator.le,
    "<": operator.lt,
}


@dataclass(frozen=True)
class Check:
    """`value` is ours divided by `against`, and must stand in `relation` to `bound`."""

    value: float
    relation: str
    bound: float
    against: str
    percent: bool = False
    complete: bool = True  # False if a peer that might have been faster was not measured
    applies: bool = True

    @property
    def holds(self) -> bool:
        return self.applies and _COMPARE[self.relation](self.value, self.bound)


@dataclass(frozen=True)
class Target:
    """Met if any of its checks holds. A check is None where its peer was not measured."""

    measure: str
    model: str
    checks: tuple[Check | None, ...]

    @property
    def verdict(self) -> str:
        made = [check for check in self.checks if check]
        if any(check.holds and check.complete for check in made):
            return "met"
        if any(check.holds for check in made):
            return "met, but not every peer ran"
        return "missed" if len(made) == len(self.checks) else "not judged: no peer ran"


def judge(results: Results) -> list[Target]:
    """Every target that `results` bear on, grouped by measure."""
    targets = [target for block in results.blocks for target in _JUDGES[block.section](block)]
    order = list(dict.fromkeys(target.measure for target in targets))
    return sorted(targets, key=lambda target: order.index(target.measure))


def fastest_peer(block: Block, measure: str) -> str | None:
    measured = [peer for peer in (*PEERS, LLAMA_NO_FLASH) if block.rounds(peer, measure)]
    return max(measured, key=lambda peer: block.median(peer, measure), default=None)


def _to_fastest(block: Block, measure: str, bound: float) -> Check | None:
    if not (peer := fastest_peer(block, measure)):
        return None
    ratio = block.median(OURS, measure) / block.median(peer, measure)
    everyone = all(block.rounds(name, measure) for name in PEERS)
    return Check(ratio, "≥", bound, peer, complete=everyone)


def _to_llama(
    block: Block, measure: str, relation: str, bound: float, ours: str = OURS, peer: str = LLAMA
) -> Check | None:
    if not block.rounds(peer, measure):
        return None
    return Check(block.median(ours, measure) / block.median(peer, measure), relation, bound, peer)


def _or_limit(
    peer: Check | None, share: float, bound: float, limit: str
) -> tuple[Check | None, Check]:
    """A share of the limit will do only where the limit itself is short of the ratio."""
    if peer is None:
        return peer, Check(share, "≥", bound, limit, percent=True, applies=False)
    ceiling = peer.value / share
    against = f"{limit}, which is {ceiling:.2f}x that peer"
    return peer, Check(share, "≥", bound, against, percent=True, applies=ceiling < peer.bound)


def _short(block: Block) -> Iterator[Target]:
    read = block.median(OURS, "decode") * block.facts["decode_bytes"]
    share = read / block.median(OURS, "read_bytes_per_s")
    checks = _or_limit(_to_fastest(block, "decode", 2.0), share, 0.8, "the read limit")
    yield Target("decode, short context", block.model, checks)

    products = block.median(OURS, "prefill") * block.facts["prefill_macs"]
    share = products / block.median(OURS, "int8_macs_per_s")
    checks = _or_limit(_to_fastest(block, "prefill", 1.4), share, 0.7, "the int8 peak")
    yield Target(f"prefill, {PREFILL} tokens", block.model, checks)

    if block.model in ("135M", "360M"):
        for measure, bound in (("decode", 1.3), ("prefill", 1.0)):
            check = _to_llama(block, measure, "≥", bound)
            yield Target(f"{measure} beside llama.cpp", block.model, (check,))


def _long(block: Block) -> Iterator[Target]:
    yield Target(f"decode after {LONG:,} tokens", block.model, (_to_fastest(block, "decode", 1.5),))
    if block.rounds(OURS, "prefill"):
        yield Target(
            f"prefill, {LONG:,} tokens", block.model, (_to_fastest(block, "prefill", 1.2),)
        )


def _batch(block: Block) -> Iterator[Target]:
    """Reaching the lower of two rates is reaching either."""
    together = block.median(OURS, "together")
    checks = (
        Check(together / block.median(OURS, "prefill"), "≥", 0.85, "our prefill", percent=True),
        Check(together / block.median(OURS, "decode"), "≥", 3.0, "one sequence"),
    )
    yield Target(f"{SEQUENCES} sequences together", block.model, checks)


def _overhead(block: Block) -> Iterator[Target]:
    pairs = zip(block.rounds(OURS, "outside_s"), block.rounds(OURS, "step_s"), strict=True)
    share = statistics.median(outside / step for outside, step in pairs)
    check = Check(share, "<", 0.05, "a decode step", percent=True)
    yield Target("Python, top-p and detokenizing", block.model, (check,))


def cache_bytes(block: Block) -> float:
    return block.facts["cached_tokens"] * block.facts["cache_bytes_per_token"]


def _memory(block: Block) -> Iterator[Target]:
    allowed = block.facts["weight_bytes"] + cache_bytes(block) + MEMORY_ALLOWANCE
    against = f"weights + cache + {MEMORY_ALLOWANCE / 1e6:.0f} MB"
    check = Check(block.median(OURS, "peak_rss_bytes") / allowed, "≤", 1.0, against, percent=True)
    yield Target("peak resident memory", block.model, (check,))


def _startup(block: Block) -> Iterator[Target]:
    yield Target("time to first token", block.model, (_to_llama(block, "seconds", "≤", 1.0),))


def _convert(block: Block) -> Iterator[Target]:
    yield Target("conversion time", block.model, (_to_llama(block, "seconds", "≤", 1.0),))
    share = max(block.rounds(OURS, "peak_rss_bytes")) / CONVERT_MEMORY
    check = Check(share, "<", 1.0, f"{CONVERT_MEMORY / 1e9} GB", percent=True)
    yield Target("conversion memory", block.model, (check,))
    # If all that was ever on disk at once is smaller than an fp32 copy, there was none.
    share = max(block.rounds(OURS, "peak_disk_bytes")) / block.facts["fp32_bytes"]
    check = Check(share, "<", 1.0, "an fp32 copy", percent=True)
    yield Target("conversion disk, all files", block.model, (check,))


def _quality(block: Block) -> Iterator[Target]:
    if block.model not in CALIBRATED_MODELS:
        yield Target("KL divergence from fp32", block.model, (_to_llama(block, "kl", "≤", 1.0),))
        return
    for suffix, ours, peer, relation, bound, kind in _QUANTIZERS:
        if block.rounds(ours, "kl"):
            error = _to_llama(block, "kl", relation, bound, ours, peer)
            size = _to_llama(block, f"{kind}_bytes", "≤", 1.0, ours, peer)
            yield Target(f"KL divergence from fp32{suffix}", block.model, (error,))
            yield Target(f"{kind} bytes{suffix}", block.model, (size,))


_JUDGES: dict[str, Callable[[Block], Iterator[Target]]] = {
    "short": _short,
    "batch": _batch,
    "long": _long,
    "overhead": _overhead,
    "memory": _memory,
    "startup": _startup,
    "convert": _convert,
    "quality": _quality,
}
