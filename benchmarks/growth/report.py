"""Running each job at both sizes, and printing how it grows."""

import argparse
import multiprocessing
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmarks.growth.cases import CASES, Inputs
from benchmarks.growth.measuring import WARM_UP_SIZE, Cost, cost, lines

_FACTOR, _LISTED = 10, 5
_Found = TypeVar("_Found")


def both_sizes(
    pool: Executor,
    inputs: Inputs,
    name: str,
    size: int,
    measure: Callable[[str, Inputs, int], _Found],
) -> tuple[_Found, _Found]:
    sizes = (size, size * _FACTOR)
    for each in (WARM_UP_SIZE, *sizes):  # writes the files, outside the measured process
        CASES[name].prepare(inputs, each)
    small, large = (pool.submit(measure, name, inputs, each).result() for each in sizes)
    return small, large


def cost_cells(rounds: list[tuple[Cost, Cost]]) -> str:
    small, large = map(min, zip(*rounds, strict=True))
    seconds = f"{small.seconds:.2f}, {large.seconds:.2f} | {large.seconds / small.seconds:.1f}"
    return f"{seconds} | {small.megabytes:.0f}, {large.megabytes:.0f}"


def line_report(small: Counter[str], large: Counter[str]) -> str:
    linear = Counter({function: _FACTOR * count for function, count in small.items()})
    over = [f"\n  {n:,} over in {where}" for where, n in (large - linear).most_common(_LISTED)]
    return f"{large.total() / small.total():.2f} times, to {large.total():,} lines{''.join(over)}"


def report(options: argparse.Namespace) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.growth.cases", "onnx_ir", "onnxruntime"])
    if not options.lines:
        print("| job | smaller size | CPU seconds | ratio | added memory, MB |")
        print("| --- " * 5 + "|")
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for name in options.only or CASES:
            size = max(round(CASES[name].size * options.scale), WARM_UP_SIZE)
            run = partial(both_sizes, pool, Inputs(Path(root)), name, size)
            amount = f"{size:,} {CASES[name].unit}"
            if options.lines:
                print(f"{name}, from {amount}: {line_report(*run(lines))}", flush=True)
            else:
                cells = cost_cells([run(cost) for _ in range(options.rounds)])
                print(f"| {name} | {amount} | {cells} |", flush=True)
