"""--target-size on models so deep that most probes hand over before the output."""

import gptq_graphs as graphs
import numpy as np
import pytest
from gptq_graphs import WIDTH, correlated

from modelkiln.quantize import quantize
from modelkiln.quantize.gptq import budget, handover, sensitivity
from modelkiln.quantize.gptq.handover import Drift, Ledger, drift


@pytest.fixture
def prices(tmp_path_factory, monkeypatch):
    """Each weight's error in one format, as the knapsack search is given it."""
    found, choose = [], budget.choose
    monkeypatch.setattr(budget, "choose", lambda *given: found.append(given[0]) or choose(*given))

    def measure(gains):
        folder = tmp_path_factory.mktemp("deep")
        monkeypatch.setenv("MODELKILN_CACHE", str(folder / "cache"))
        source = graphs.network(gains=gains).save(folder / "source/model.onnx")
        np.savez(samples := folder / "samples.npz", x=correlated(64, WIDTH, 1)[None])
        options = {"block_size": 32, "is_symmetric": True, "threads": 1}
        quantize(source, folder / "out", "q4", calibration=samples, target_size="1GB", **options)
        return found[-1][:, 0]

    return measure


def test_prices_are_near_those_of_probes_that_all_reach_the_output(prices, monkeypatch):
    gains = np.exp(np.random.default_rng(0).uniform(-5, -1, 30))
    bounded = prices(gains)
    monkeypatch.setattr(handover, "MOST_PROBES", 1000)
    whole = prices(gains)
    assert whole.max() > 1000 * whole.min()
    assert (bounded == whole).sum() >= 32 and (bounded != whole).sum() > 20
    np.testing.assert_allclose(bounded, whole, rtol=0.25)


def test_each_further_layer_adds_the_same_number_of_steps(prices, monkeypatch):
    steps, move_on = [], sensitivity.move_on
    monkeypatch.setattr(sensitivity, "move_on", lambda *given: steps.append(0) or move_on(*given))
    monkeypatch.setattr(handover, "MOST_PROBES", 4)
    counts = []
    for layers in (3, 6, 9):
        steps.clear()
        prices([0.1] * layers)
        counts.append(len(steps))
    assert np.diff(counts).tolist() == [3 * 2 * 4] * 2


def ledger_after(*drifts):
    ledger = Ledger({})
    ledger.start(len(drifts))
    return ledger, ledger.thin([Drift(frozenset(values), size) for values, size in drifts])


def test_a_chain_of_handovers_multiplies_its_ratios(monkeypatch):
    monkeypatch.setattr(handover, "MOST_PROBES", 1)
    ledger, kept = ledger_after(("x", 0), ("x", 0), ("x", 1), ("x", 4), ("x", 8))
    assert kept == [4]
    assert ledger.errors([80]).tolist() == [0, 0, 10, 40, 80]


def test_a_probe_in_a_branch_of_its_own_goes_on_however_small_it_is(monkeypatch):
    monkeypatch.setattr(handover, "MOST_PROBES", 2)
    assert ledger_after(("y", 1e-9), ("x", 2), ("x", 1))[1] == [0, 1]


def test_a_drift_passes_over_masks_and_padding_but_not_over_an_overflow():
    rows = np.array([[3, 4], [0, 0], [1, -np.inf]], np.float32)
    exact = {"x": rows, "mask": rows[2].copy(), "boxes": np.ones(3), "labels": np.array(["a"])}
    assert drift(exact, {key: value.copy() for key, value in exact.items()}) == (frozenset(), 0)
    assert drift(exact, exact | {"x": rows + np.float32([0, 2.5])}) == ({"x"}, 0.25)
    assert drift(exact, exact | {"x": rows * np.nan}).size == np.inf
    others = {"boxes": np.ones(2), "labels": np.array(["b"])}
    assert drift(exact, exact | others) == ({"boxes", "labels"}, 2)
