"""Tokens per second: short, batch and long, and the share of a step outside the runner."""

from collections.abc import Iterator

from benchmarks.method import (
    CAPACITY,
    DECODE,
    LLAMA,
    LLAMA_NO_FLASH,
    LONG,
    LONG_PREFILL_MODELS,
    OURS,
    PREFILL,
    SEQUENCES,
    SHORT_PROMPT,
)
from benchmarks.processes import BenchmarkError
from benchmarks.results import Block
from benchmarks.run import Run, record, turns

_SPARE = 2  # the token that prefill chooses, and the one that tasks.prefill leaves


def short_and_batch(run: Run, model: str) -> Iterator[Block]:
    """The two share their rounds: a batch is judged by our prefill and decode of the same time."""
    short, batch = run.wants("short", model), run.wants("batch", model)
    engines = [OURS, *run.tiers(), *run.peers] if short else [OURS]
    with run.warm_workers(engines, model, PREFILL + _SPARE) as workers:
        ours = workers[OURS]
        for name, runner in run.tiers().items() if short else ():
            if (loaded := workers[name].call("runner")) != runner:
                raise BenchmarkError(f"Runner {runner} was asked for, but {loaded} was loaded.")
        alone = run.block("short" if short else "batch", model, workers)
        together = run.block("batch", model, {OURS: ours})
        alone.facts = ours.call("workload")
        for number in range(run.rounds):
            prompt = run.tokens(PREFILL)
            for name, worker in turns(workers, number):
                record(alone, name, prefill=worker.call("time_prefill", prompt, 0))
            if short:
                record(alone, OURS, **ours.call("limits"))
            prompt = run.tokens(SHORT_PROMPT)
            for name, worker in turns(workers, number):
                worker.call("time_prefill", prompt, DECODE)
                record(alone, name, decode=worker.call("time_decode", DECODE))
            if batch:
                prompts = [run.tokens(SHORT_PROMPT) for _ in range(SEQUENCES)]
                record(together, OURS, together=ours.call("decode_together", prompts))
    if short:
        yield alone
    if batch:
        together.samples[OURS] |= {key: alone.rounds(OURS, key) for key in ("prefill", "decode")}
        yield together


def long(run: Run, model: str) -> Iterator[Block]:
    """Where the prefill is timed, each round decodes after its own.

    Elsewhere one prefill serves all rounds, each of which goes on from the last. The context then
    grows by DECODE tokens a round, for every engine alike. llama.cpp without flash attention is
    there for its decode alone, so it never reads a second prompt.
    """
    timed = model in LONG_PREFILL_MODELS
    steps = DECODE if timed else DECODE * run.rounds
    engines = [OURS, *run.peers, *([LLAMA_NO_FLASH] if LLAMA in run.peers else [])]
    with run.warm_workers(engines, model, LONG + steps + _SPARE) as workers:
        block = run.block("long", model, workers)
        for number in range(run.rounds):
            if timed or number == 0:
                prompt = run.tokens(LONG)
                for name, worker in turns(workers, number):
                    if timed and name != LLAMA_NO_FLASH:
                        record(block, name, prefill=worker.call("time_prefill", prompt, steps))
                    elif number == 0:
                        record(block, name, filling=worker.call("time_prefill", prompt, steps))
                    else:
                        worker.call("rewind", LONG)
            for name, worker in turns(workers, number):
                record(block, name, decode=worker.call("time_decode", DECODE))
    yield block


def check_long_rounds(rounds: int) -> None:
    most = (CAPACITY - LONG - _SPARE) // DECODE
    if rounds > most:
        raise BenchmarkError(f"The context holds {most} rounds of `long`, not {rounds}.")


def overhead(run: Run, model: str) -> Iterator[Block]:
    with run.warm_workers([OURS], model, CAPACITY) as workers:
        block = run.block("overhead", model, workers)
        for _ in range(run.rounds):
            record(block, OURS, **workers[OURS].call("overhead"))
    yield block
