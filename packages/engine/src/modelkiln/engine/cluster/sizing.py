"""How many engines fit on a cluster, and what each reserves."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.errors import LimitError

# By default. A smaller reservation is easier to place, and loses less work when it dies.
_MOST_THREADS = 8
_ON_GPU = ("cuda", "rocm", "migraphx", "tensorrt")  # parts of a runner's or a provider's name
_RUNNER_VARIABLE = "MODELKILN_RUNNER"

Node = Mapping[str, float]  # Ray's resources


@dataclass(frozen=True)
class Share:
    """One engine's: a CPU for each of its threads."""

    threads: int
    gpus: int
    memory: int  # bytes
    preset: str | None  # the command's MODELKILN_RUNNER, which workers do not inherit

    @property
    def reserved(self) -> dict[str, Any]:
        """As an actor's options."""
        options = {"num_cpus": self.threads, "num_gpus": self.gpus, "memory": self.memory}
        if self.preset is None:
            return options
        return options | {"runtime_env": {"env_vars": {_RUNNER_VARIABLE: self.preset}}}

    def count(self, nodes: Sequence[Node]) -> int:
        needs = {"CPU": self.threads, "GPU": self.gpus, "memory": self.memory}
        return sum(
            min(int(node.get(name, 0) // need) for name, need in needs.items() if need)
            for node in nodes
        )

    def __str__(self) -> str:
        gpu = ", a GPU" * self.gpus
        return f"{plural(self.threads, 'CPU')}{gpu} and {math.ceil(self.memory / 1e6):,} MB"


def choose_share(
    nodes: Sequence[Node],
    engines: int,
    memory: int,
    threads: int | None,
    runner: str | None = None,
    provider: str | None = None,
) -> Share:
    """A share of which `engines` fit."""
    preset = os.environ.get(_RUNNER_VARIABLE) or None
    named = f"{runner or preset} {provider}".lower()
    gpus = int(any(kind in named for kind in _ON_GPU))
    if threads is not None:
        choices = [thread_count(threads)]
    else:
        cpus = min((int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1), default=1)
        choices = [*range(cpus // math.ceil(cpus / _MOST_THREADS), 0, -1)]
    for choice in choices:
        if (share := Share(choice, gpus, memory, preset)).count(nodes) >= engines:
            return share
    total = int(sum(node.get("CPU", 0) for node in nodes))
    raise LimitError(
        f"The Ray cluster has {plural(total, 'CPU')} on {plural(len(nodes), 'node')}, which is "
        f"room for {share.count(nodes)} engines of {share} each, not {engines}. Add nodes, or ask "
        "for less."
    )


def live_nodes() -> list[Node]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def note_if_busy(share: Share, engines: int) -> None:
    import ray

    if share.count([ray.available_resources()]) < engines:
        progress.note("Other work holds the cluster's resources. This starts once it frees them.")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
