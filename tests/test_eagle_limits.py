"""A base and its draft that cannot go together are refused before a weight is packed."""

import pytest
from eagle_reference import write_draft
from export_reference import write_tiny

from modelkiln.contract import InputError, LimitError
from modelkiln.engine import build, footprint
from modelkiln.engine.inspection import inspect_engine
from modelkiln.engine.packing import WeightFile
from modelkiln.export import export

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    write_tiny(folder / "model", vocab_size=24)
    export(folder / "model", folder / "base")
    export(write_draft(folder / "head"), folder / "draft")
    return folder


@pytest.mark.parametrize(("first", "second"), [("base", "draft"), ("draft", "base")])
def test_in_either_order(bundles, tmp_path, monkeypatch, first, second):
    def add(role, name, capacity=128):
        options = {f"eagle_{role}": True, "max_kv_cache_capacity": capacity}
        folder = build(bundles / role, tmp_path / name, **options)
        return inspect_engine(folder)["memory"]["total_bytes"]

    add(first, "pair")
    both = add(second, "pair")
    add(first, "engine")
    monkeypatch.setattr(footprint, "memory_budget", lambda: int(both * 1.02))
    add(second, "pair")
    monkeypatch.setattr(footprint, "memory_budget", lambda: int(both * 0.98))
    add(second, "alone")
    monkeypatch.setattr(WeightFile, "__init__", lambda *_: pytest.fail("It began to pack."))
    with pytest.raises(LimitError, match="Lower max_kv_cache_capacity from 128"):
        add(second, "engine")
    with pytest.raises(InputError, match="The draft's max_kv_cache_capacity"):
        add(second, "engine", capacity=64 if second == "draft" else 129)
