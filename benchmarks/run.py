"""What the sections of one run share: its choices, its files and the order of turns."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from benchmarks.files import Files
from benchmarks.method import (
    GENAI,
    LLAMA,
    LLAMA_IQ4,
    LLAMA_NO_FLASH,
    OPENVINO,
    ORDINARY_TOKENS,
    OURS,
    OURS_GPTQ,
    OURS_INT8,
    OURS_SIZED,
    WARM_UP_DECODE,
    WARM_UP_PROMPT,
)
from benchmarks.processes import say
from benchmarks.results import Block
from benchmarks.workers import Worker

T = TypeVar("T")

_PEER_DRIVERS = {
    LLAMA: "benchmarks.engines.llama:LlamaDriver",
    LLAMA_IQ4: "benchmarks.engines.llama:LlamaDriver",
    GENAI: "benchmarks.engines.genai:GenaiDriver",
    OPENVINO: "benchmarks.engines.vino:OpenvinoDriver",
}
_OUR_DRIVER = "benchmarks.engines.kiln:KilnDriver"


@dataclass
class Run:
    files: Files
    plan: Mapping[str, Sequence[str]]  # section: models
    peers: Sequence[str]
    rounds: int
    runners: Sequence[str] = ()  # our tiers to time beside the default one
    text: Path | None = None
    started: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%d %H:%M}")
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def wants(self, section: str, model: str) -> bool:
        return model in self.plan.get(section, ())

    def block(self, section: str, model: str, workers: Mapping[str, Worker] = {}) -> Block:
        engines = {name: worker.description for name, worker in workers.items()}
        return Block(section=section, model=model, started=self.started, engines=engines)

    def tokens(self, count: int) -> list[int]:
        """New ones on every call, so that no prefix cache helps."""
        return self._random.choices(ORDINARY_TOKENS, k=count)

    def path(self, engine: str, model: str) -> Path:
        """The engine's file or folder for `model`, made if need be."""
        if engine == GENAI:
            return self.files.genai(model)
        if engine in (LLAMA, LLAMA_NO_FLASH, OPENVINO):
            return self.files.gguf(model)
        if engine == LLAMA_IQ4:
            return self.files.best_gguf(model)
        if engine in (OURS_GPTQ, OURS_SIZED):
            return self.files.gptq_engine(model, sized=engine == OURS_SIZED)
        return self.files.engine(model, "int8" if engine == OURS_INT8 else None)

    def tiers(self) -> dict[str, str]:
        """The name that each of `runners` has in the results, and the runner."""
        return {f"{OURS}, {runner}": runner for runner in self.runners}

    def worker(self, engine: str, model: str, capacity: int) -> Worker:
        """A freshly loaded engine, for sequences of up to `capacity` tokens."""
        path = self.path(engine, model)
        if engine == LLAMA_NO_FLASH:
            return Worker(_PEER_DRIVERS[LLAMA], path, capacity, False)
        if engine in _PEER_DRIVERS:
            return Worker(_PEER_DRIVERS[engine], path, capacity)
        return Worker(_OUR_DRIVER, path, self.tiers().get(engine))

    @contextmanager
    def warm_workers(
        self, engines: Sequence[str], model: str, capacity: int
    ) -> Iterator[dict[str, Worker]]:
        with ExitStack() as stack:
            workers = {
                name: stack.enter_context(self.worker(name, model, capacity)) for name in engines
            }
            prompt = self.tokens(WARM_UP_PROMPT)
            for worker in workers.values():
                worker.call("time_prefill", prompt, WARM_UP_DECODE)
                worker.call("time_decode", WARM_UP_DECODE)
            yield workers


def turns(players: Mapping[str, T], round_number: int) -> list[tuple[str, T]]:
    """The order for a round. Each round another goes first, so that drift favours nobody."""
    order = list(players.items())
    first = round_number % len(order)
    return order[first:] + order[:first]


def record(block: Block, engine: str, **values: float) -> None:
    block.add(engine, **values)
    figures = ", ".join(f"{measure} {value:.4g}" for measure, value in values.items())
    say(f"{block.section} {block.model}: {engine}: {figures}")
