"""What an engine reserves, on clusters that the tests cannot start."""

import pytest

from modelkiln.contract.errors import LimitError
from modelkiln.engine.cluster.sizing import choose_share


def nodes(*cpus, **others):
    return [{"CPU": count, "memory": 100, **others} for count in cpus]


@pytest.mark.parametrize(
    ("cluster", "engines", "memory", "asked", "threads", "room"),
    [
        (nodes(0, 64, 64), 1, 1, None, 8, 16),
        (nodes(12), 1, 1, None, 6, 2),
        (nodes(4, 16), 1, 1, None, 4, 5),
        (nodes(4, 4), 3, 1, None, 2, 4),
        (nodes(64), 1, 40, None, 8, 2),
        (nodes(4, 16), 1, 1, 16, 16, 1),
    ],
)
def test_threads_and_room(cluster, engines, memory, asked, threads, room):
    share = choose_share(cluster, engines, memory, asked)
    assert (share.reserved["num_cpus"], share.count(cluster)) == (threads, room)


def test_a_gpu_is_reserved_only_if_named(monkeypatch):
    monkeypatch.setenv("MODELKILN_RUNNER", "cuda")
    cluster = nodes(32, GPU=2)
    assert choose_share(cluster, 1, 1, None, "cpu_avx2", None).count(cluster) == 4
    assert choose_share(cluster, 1, 1, None).count(cluster) == 2
    monkeypatch.delenv("MODELKILN_RUNNER")
    assert choose_share(cluster, 1, 1, None).count(cluster) == 4
    assert choose_share(cluster, 1, 1, None, "cuda", None).count(cluster) == 2


def test_what_cannot_fit_is_refused():
    with pytest.raises(LimitError, match=r"4 CPUs on 2 nodes, .* room for 0 engines of 3 CPUs"):
        choose_share(nodes(2, 2), 1, 1, 3)
