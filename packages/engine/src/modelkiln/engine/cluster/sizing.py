"""How many engines fit on a cluster, and what each reserves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.errors import LimitError

# By default. A smaller reservation is easier to place, and loses less work when it dies.
_MOST_THREADS = 8
_ON_GPU = ("cuda", "rocm", "migraphx", "tensorrt")  # parts of a runner's or a provider's name

Node = Mapping[str, float]  # Ray's resources


@dataclass(frozen=True)
class Share:
    """One engine's: a CPU for each of its threads."""

    threads: int
    gpus: int
    memory: int  # bytes

    @property
    def reserved(self) -> dict[str, Any]:
        return {"num_cpus": self.threads, "num_gpus": self.gpus, "memory": self.memory}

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
    nodes: Sequence[Node], engines: int, memory: int, threads: int | None, *devices: str | None
) -> Share:
    """A share of which `engines` fit. `devices` are the runner and the provider, if named."""
    gpus = int(any(kind in name.lower() for name in devices if name for kind in _ON_GPU))
    if threads is not None:
        choices = [thread_count(threads)]
    else:
        cpus = min((int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1), default=1)
        choices = [*range(cpus // math.ceil(cpus / _MOST_THREADS), 0, -1)]
    for choice in choices:
        if (share := Share(choice, gpus, memory)).count(nodes) >= engines:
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
