"""One engine, packed once on this machine, gives the same logits on every tier."""

import numpy as np
import pytest
from engine_graphs import decoder, error, logits_of, tokens

from modelkiln.engine import _native, build

PROMPT = tokens(40)

# With int8 inputs, a last bit that differs can move a code by one, and so a later value by 1/127 of
# its block's largest. The rest is held to the rounding of fp32.
MODES = {
    "fp32": ("fp32", "auto", 2e-5),
    "bf16": ("bf16", "auto", 2e-5),
    "q4": ("q4", "float", 2e-5),
    "q4-int8": ("q4", "int8", 2e-2),
    "q8-int8": ("q8", "int8", 2e-2),
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Each mode's folder, and its logits from this machine's best runner."""
    made = {}
    for mode, (storage, activations, _) in MODES.items():
        folder = tmp_path_factory.mktemp(mode)
        graph = decoder(storage=storage, bias=True, head_norms=True, windows=[-1, 9])
        build(
            graph.save(folder / "bundle"),
            folder / "engine",
            activations=activations,
            kv_dtype="fp32",
        )
        made[mode] = folder / "engine", logits_of(folder / "engine", PROMPT)
    return made


@pytest.mark.parametrize("mode", MODES)
def test_the_logits_of_this_machine(runner, engines, mode, monkeypatch):
    folder, expected = engines[mode]
    sessions = []

    def open_through_the_driver(_, *arguments):
        sessions.append(runner.session(*arguments))
        return sessions[-1]

    monkeypatch.setattr(_native, "Session", open_through_the_driver)

    found = logits_of(folder, PROMPT)

    assert len(sessions) == 1
    assert error(found, expected) < MODES[mode][2]
    assert np.median(np.abs(found - expected)) < 2e-5 * np.abs(expected).max()
