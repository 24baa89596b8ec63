"""--target-size on models so deep that most probes hand over before the output."""

import gptq_graphs as graphs
import numpy as np
import pytest
from gptq_graphs import WIDTH, correlated
from quantize_graphs import Graph, normal

from modelkiln.quantize import quantize
from modelkiln.quantize.gptq import budget, handover
from modelkiln.quantize.gptq.handover import Drift, Ledger, drift


@pytest.fixture
def prices(tmp_path_factory, monkeypatch):
    """Each weight's error in one format, as the knapsack search is given it."""
    found, choose = [], budget.choose
    monkeypatch.setattr(budget, "choose", lambda *given: found.append(given[0]) or choose(*given))

    def measure(graph):
        folder = tmp_path_factory.mktemp("deep")
        monkeypatch.setenv("MODELKILN_CACHE", str(folder / "cache"))
        source = graph.save(folder / "source/model.onnx")
        np.savez(samples := folder / "samples.npz", x=correlated(64, WIDTH, 1)[None])
        options = {"block_size": 32, "is_symmetric": True, "threads": 1}
        quantize(source, folder / "out", "q4", calibration=samples, target_size="1GB", **options)
        return found[-1][:, 0]

    return measure


def linear(graph, x, gain=1):
    weight = normal(WIDTH, WIDTH, seed=len(graph.nodes)) * np.float32(gain / 8)
    return graph.op("MatMul", x, graph.store(f"w{len(graph.nodes)}", weight))


def chain(layers):
    return graphs.network(gains=np.exp(np.random.default_rng(0).uniform(-5, -1, layers)))


def with_heads(layers):
    """Each layer has an output of its own, which no later layer reads."""
    graph = Graph()
    x = graph.input("x", ["rows", WIDTH])
    for gain in np.exp(np.random.default_rng(0).uniform(-4, -1, layers)):
        x = graph.op("Add", x, linear(graph, x, gain))
        graph.output(graph.op("Tanh", linear(graph, x)))
    return graph


def experts(count):
    """Side by side, and weighted only once all have run."""
    graph = Graph()
    total = x = graph.input("x", ["rows", WIDTH])
    for n, gain in enumerate(np.exp(np.random.default_rng(0).uniform(-4, 0, count))):
        result = linear(graph, graph.op("Relu", linear(graph, x)))
        total = graph.op(
            "Add", total, graph.op("Mul", result, graph.store(f"g{n}", np.float32(gain)))
        )
    return graph.output(linear(graph, total))


@pytest.mark.parametrize(
    ("graph", "factor"), [(chain(30), 1.25), (with_heads(45), 1.25), (experts(40), 2)]
)
def test_prices_are_near_those_of_unbounded_probes(prices, graph, factor, monkeypatch):
    bounded = prices(graph)
    monkeypatch.setattr(handover, "MOST_PROBES", 1000)
    whole = prices(graph)
    assert whole.max() > 300 * whole.min() > 0
    assert 1 < np.maximum(bounded / whole, whole / bounded).max() < factor


@pytest.mark.parametrize("model", [chain, with_heads])
def test_each_further_layer_adds_the_same_work(prices, model, monkeypatch):
    compared, compare = [], handover._relative_error
    monkeypatch.setattr(handover, "_relative_error", lambda *x: compared.append(0) or compare(*x))
    monkeypatch.setattr(handover, "MOST_PROBES", 4)
    counts = []
    for layers in (6, 12, 18):
        compared.clear()
        prices(model(layers))
        counts.append(len(compared))
    assert 0 < counts[2] - counts[1] <= counts[1] - counts[0]


def test_the_order_of_nodes_in_the_file_changes_no_price(prices):
    (backwards := chain(3)).nodes.reverse()
    assert prices(backwards).tolist() == prices(chain(3)).tolist()


def thinned(ledger, *drifts):
    return ledger.thin([Drift(frozenset(values), size) for values, size in drifts])


def test_a_site_keeps_its_own_error_and_shares_what_follows_its_handover(monkeypatch):
    monkeypatch.setattr(handover, "MOST_PROBES", 1)
    (ledger := Ledger({})).record([1, 2, 3, 4, 5])
    assert thinned(ledger, ("x", 0), ("x", 0), ("x", 1), ("x", 4), ("x", 8)) == [4]
    ledger.record([80])
    assert ledger.errors().tolist() == [1, 2, 3 + 10, 4 + 40, 5 + 80]


def test_a_probe_in_a_branch_of_its_own_goes_on_however_small_it_is(monkeypatch):
    monkeypatch.setattr(handover, "MOST_PROBES", 1)
    (ledger := Ledger({})).record([0, 0, 0])
    assert thinned(ledger, ("x", 2), ("y", 1e-9), ("x", 1)) == [0, 1]


def test_a_drift_passes_over_masks_and_padding_but_not_over_an_overflow():
    rows = np.array([[3, 4], [0, 0], [1, -np.inf]], np.float32)
    exact = {"x": rows, "mask": rows[2].copy(), "boxes": np.ones(3), "labels": np.array(["a"])}
    assert drift(exact, {key: value.copy() for key, value in exact.items()}) == (frozenset(), 0)
    assert drift(exact, exact | {"x": rows + np.float32([0, 2.5])}) == ({"x"}, 0.25)
    assert drift(exact, exact | {"x": rows * np.nan}).size == np.inf
    others = {"boxes": np.ones(2), "labels": np.array(["b"])}
    assert drift(exact, exact | others) == ({"boxes", "labels"}, 2)
