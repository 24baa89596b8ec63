"""What an engine costs apart from its speed: memory, start-up and conversion."""

import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks import processes
from benchmarks.method import (
    CAPACITY,
    CONVERT_ROUNDS,
    DECODE,
    LLAMA,
    OURS,
    PREFILL,
    QUESTION,
    STARTUP_TOKENS,
)
from benchmarks.processes import Argv, first_output, modelkiln, script
from benchmarks.results import Block
from benchmarks.run import Run, record, turns

_DISK_POLL_S = 0.25


def memory(run: Run, model: str) -> Iterator[Block]:
    """The peak of a new process that loads the engine, reads a prompt and decodes."""
    with run.worker(OURS, model, CAPACITY) as worker:
        block = run.block("memory", model, {OURS: worker})
        worker.call("time_prefill", run.tokens(PREFILL), DECODE)
        worker.call("time_decode", DECODE)
        record(block, OURS, peak_rss_bytes=worker.call("peak_resident"))
        block.facts = worker.call("workload") | {"cached_tokens": PREFILL + DECODE}
    yield block


def startup(run: Run, model: str) -> Iterator[Block]:
    """From the start of a process to the first character of a chat answer, files in memory."""
    sampling = ["--max-tokens", str(STARTUP_TOKENS), "--temperature", "0"]
    commands = {OURS: modelkiln("generate", run.path(OURS, model), QUESTION, *sampling)}
    if LLAMA in run.peers:
        commands[LLAMA] = script("llama_answer", run.path(LLAMA, model))
    block = run.block("startup", model)
    for command in commands.values():
        first_output(command)
    for number in range(run.rounds):
        for name, command in turns(commands, number):
            record(block, name, seconds=first_output(command))
    yield block


def convert(run: Run, model: str) -> Iterator[Block]:
    """From a checkpoint, read once beforehand, to what the engine loads."""
    recipes: dict[str, Callable[[str, Path], list[Argv]]] = {OURS: run.files.our_commands}
    if LLAMA in run.peers:
        recipes[LLAMA] = run.files.llama_commands
    checkpoint = run.files.checkpoint(model)
    block = run.block("convert", model)
    block.facts = {"fp32_bytes": 4 * _count_parameters(checkpoint)}
    for number in range(min(run.rounds, CONVERT_ROUNDS)):
        for name, recipe in turns(recipes, number):
            _read_through(checkpoint)
            os.sync()  # nobody pays for writing out what another left
            with run.files.scratch() as folder:
                record(block, name, **measure_commands(recipe(model, folder), folder))
    yield block


def measure_commands(commands: Sequence[Argv], folder: Path) -> dict[str, float]:
    """Total time, the highest memory of any, and the most that `folder` held at one time.

    Temporary files and modelkiln's cache go into `folder` too, so that they count.
    """
    (folder / "tmp").mkdir()
    places = {"TMPDIR": str(folder / "tmp"), "MODELKILN_CACHE": str(folder / "cache")}
    sizes: list[int] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_DISK_POLL_S):
            sizes.append(disk_bytes(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        costs = []
        for command in commands:
            costs.append(processes.run(command, places))
            sizes.append(disk_bytes(folder))
    finally:
        done.set()
        watcher.join()
    return {
        "seconds": sum(cost.seconds for cost in costs),
        "peak_rss_bytes": max(cost.peak_rss_bytes for cost in costs),
        "peak_disk_bytes": max(sizes),
    }


def disk_bytes(folder: Path) -> int:
    """The size of the files under `folder`, with hard links counted once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # renamed or removed since it was listed
                status = Path(parent, name).lstat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _count_parameters(checkpoint: Path) -> int:
    count = 0
    for path in checkpoint.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        count += sum(math.prod(entry["shape"]) for entry in header.values() if "dtype" in entry)
    return count


def _read_through(checkpoint: Path) -> None:
    for path in checkpoint.glob("*.safetensors"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
