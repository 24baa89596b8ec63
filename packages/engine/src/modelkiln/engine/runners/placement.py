"""Whether an engine goes on a GPU: it must fit, and the runner must answer as the CPU does."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from modelkiln.contract import progress
from modelkiln.contract.cache import cache_root
from modelkiln.contract.errors import LimitError, RunnerError
from modelkiln.contract.loading import Candidate, load_first
from modelkiln.contract.manifest import Manifest, hash_file, hash_json
from modelkiln.engine import _native
from modelkiln.engine.eagle.pairing import table_lookup
from modelkiln.engine.footprint import SHARE, size_text
from modelkiln.engine.limits import DEFAULT_CAPACITY, Limits
from modelkiln.engine.plan import DRAFT_FOLDER, PLAN, WEIGHTS, Plan
from modelkiln.engine.runners.choice import Runner, load_runner, open_runner
from modelkiln.engine.sessions import session_bytes

_DRIVER_BYTES = 128 << 20  # left for the kernels' code and stacks, which load at their first launch
_TRIAL_VERSION = 1  # a new one has every runner checked again


class Tenant(NamedTuple):
    """A plan that gets a session of its own."""

    folder: Path
    plan: Plan
    weight_bytes: int


def on_best_device(
    runner: Runner, folder: Path, manifest: Manifest, plan: Plan, draft: object
) -> tuple[Runner, Plan]:
    """A named GPU runner is taken or refused. Under `auto`, `runner` is the last resort."""
    tenants = _tenants(folder, manifest, plan, draft)
    elastic = bool(manifest.options.get("whole_context"))

    def admit(one: Runner) -> tuple[Runner, Plan]:
        device = device_of(one)
        if device and not device.is_gpu and one is not runner:
            raise RunnerError(f"{device.name} is no GPU, and is taken only when asked for by name.")
        limits = _fitting_limits(one, device, tenants, elastic) if device else plan.limits
        check_answers(one)
        if device and limits != plan.limits:
            progress.warn(
                f"{device.name} has memory for {limits.max_kv_cache_capacity:,} of the engine's "
                f"{plan.limits.max_kv_cache_capacity:,} positions. A CPU runner would take all."
            )
        return one, replace(plan, limits=limits)

    def load(candidate: Candidate) -> tuple[Runner, Plan]:
        return (runner, plan) if candidate is runner.candidate else admit(open_runner(candidate))

    if not runner.on_gpu:
        return load_first([*runner.rivals, runner.candidate], load).library
    try:
        return admit(runner)
    except (LimitError, RunnerError) as error:
        raise type(error)(f"The runner {runner.name} cannot be used: {error}") from error


def device_of(runner: Runner) -> _native.Device | None:
    try:
        return runner.device()
    except _native.Failure as failure:
        raise RunnerError(f"{failure.args[1]}.") from None


def check_answers(runner: Runner) -> None:
    """A pass is remembered. A failure may have had a passing cause, so it is not."""
    device = device_of(runner)
    where = [device.name, device.driver, device.wave] if device else []
    key = hash_json([_TRIAL_VERSION, hash_file(runner.candidate.variant.library), where])
    record = cache_root() / "checked" / f"{runner.name}-{key}"
    if record.exists():
        return
    from modelkiln.engine.runners.trial import disagreement

    with progress.stage(f"Checking {runner.name} against the CPU"):
        try:
            problem = disagreement(runner, load_runner("auto"))
        except _native.Failure as failure:
            raise RunnerError(f"it fails on a small input: {failure.args[1]}.") from None
        if problem:
            place = f" on {device.name} with driver {device.driver}" if device else ""
            raise RunnerError(
                f"it disagrees with the CPU{place}, as {problem}. Update the driver, or build "
                "the runner again."
            )
    with suppress(OSError):  # then it is checked at each load
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()


def _tenants(folder: Path, manifest: Manifest, plan: Plan, draft: object) -> list[Tenant]:
    """The engine, and then its draft. One that cannot be a draft is refused when it is opened."""
    base = Tenant(folder, plan, manifest.files[WEIGHTS].size)
    if isinstance(draft, Path):
        own, files, prefix, tenants = draft, Manifest.read(draft, "engine").files, "", [base]
    elif draft == "eagle":
        own, files, prefix = folder / DRAFT_FOLDER, manifest.files, f"{DRAFT_FOLDER}/"
        tenants = [base, base._replace(plan=table_lookup(plan))]
    else:
        return [base]
    if prefix + WEIGHTS in files and (own / PLAN).is_file():
        tenants.append(Tenant(own, Plan.read(own / PLAN), files[prefix + WEIGHTS].size))
    return tenants


def _fitting_limits(
    runner: Runner, device: _native.Device, tenants: Sequence[Tenant], elastic: bool
) -> Limits:
    """The engine's own. An `elastic` one's context was chosen for the host, so it may shrink."""
    limits = tenants[0].plan.limits
    capacity, free = limits.max_kv_cache_capacity, device.free_bytes
    needed = partial(_device_bytes, runner, tenants)
    if not elastic and needed(capacity) <= free:
        return limits
    most = _most(needed, capacity, free)
    if elastic and most >= (modest := min(capacity, DEFAULT_CAPACITY)):
        tokens = max(_most(needed, capacity, int(free * SHARE)), modest)
        longest = min(tokens, limits.max_input_len)
        return replace(limits, max_input_len=longest, max_kv_cache_capacity=tokens)
    if most:
        remedy = f"build it with --max-kv-cache-capacity {most} or less"
        remedy += " or a smaller --max-batch-size" * (limits.max_batch_size > 1)
    else:
        remedy = "quantize the model or choose a smaller one"
    tokens = min(capacity, DEFAULT_CAPACITY) if elastic else capacity
    who = "the engine and its draft need" if len(tenants) > 1 else "the engine needs"
    raise LimitError(
        f"{who} {size_text(needed(tokens))} for {limits.max_batch_size:,} x {tokens:,} tokens, "
        f"and {device.name} has {size_text(free)} free of {size_text(device.total_bytes)}. "
        f"Free some, or {remedy}."
    )


def _device_bytes(runner: Runner, tenants: Sequence[Tenant], tokens: int) -> int:
    """With that capacity. A draft caches the same sequences as its base."""
    base, total = tenants[0].plan.limits, _DRIVER_BYTES
    for folder, plan, weight_bytes in tenants:
        capacity = min(tokens, plan.limits.max_kv_cache_capacity)
        limits = replace(base, max_input_len=1, max_kv_cache_capacity=capacity)
        total += session_bytes(folder, replace(plan, limits=limits), weight_bytes, runner)
    return total


def _most(needed: Callable[[int], int], capacity: int, budget: int) -> int:
    return bisect_right(range(1, capacity + 1), budget, key=needed)
