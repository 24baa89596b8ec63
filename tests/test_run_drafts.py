"""`modelkiln run --speculation` with a draft model that is not yet an engine."""

import os
import shutil

import pytest

from modelkiln.cli.engines import open_engine
from modelkiln.contract import DamagedFileError, InputError
from modelkiln.engine.prompting import Flags

pytestmark = pytest.mark.torch


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """When each cached engine was made, by its folder."""
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    found = lambda: tmp_path.glob("cache/engines/*/weights.bin")  # noqa: E731
    return lambda: {path.parent: path.stat().st_mtime_ns for path in found()}


def answer(model, **flags):
    with open_engine(str(model), "fp32", Flags(threads=1, **flags)) as engine:
        return engine.generate("w1 w2 w3", max_tokens=12)


def test_a_draft_is_cached_and_only_what_is_damaged_is_made_again(
    chat_model, chat_bundle, chat_engine, engines, tmp_path
):
    plain, main = answer(chat_bundle), engines()
    done = answer(chat_bundle, speculation=str(chat_model), tree_size=4)
    assert done.token_ids == plain.token_ids and done.acceptance.accepted > 0
    both = engines()
    (draft,) = both.keys() - main.keys()
    assert draft.name.startswith("tiny-q4-")
    answer(chat_engine, speculation=str(chat_model))
    assert engines() == both

    os.truncate(draft / "weights.bin", 100)
    assert answer(chat_bundle, speculation=str(chat_model)).token_ids == plain.token_ids
    own = shutil.copytree(draft, tmp_path / "own")
    os.truncate(own / "weights.bin", 100)
    with pytest.raises(DamagedFileError, match=r"own/weights\.bin"):
        answer(chat_bundle, speculation=str(own))
    assert main.items() < engines().items()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"speculation": "lokup"}, "not 'lokup'"),
        ({"speculation": "./absent"}, "no folder './absent'"),
        ({"speculation": "eagle"}, "no EAGLE draft"),
        ({"tree_size": 4}, "no EAGLE draft"),
        ({"speculation": "lookup", "provider": "cpu"}, "cannot speculate"),
    ],
)
def test_what_cannot_speculate_is_refused_before_any_build(chat_bundle, engines, flags, words):
    with pytest.raises(InputError, match=words):
        answer(chat_bundle, **flags)
    assert not engines()
