"""Adapter folders as people have them, and the registry. tests/test_lora.py compares with PEFT."""

import base64
import json
import shutil
import threading

import numpy as np
import pytest
from engine_graphs import Graph, decoder, error, logits_of, tokens
from safetensors.numpy import save_file

from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.manifest import MANIFEST
from modelkiln.contract.onnx_weights import MODULE_KEY
from modelkiln.engine import Engine, build
from modelkiln.engine.lora.peft import CONFIG, TENSORS

A, B = (f"base_model.model.v0.lora_{side}.weight" for side in "AB")
IDS = tokens(9)


def named_decoder(folds=None):
    class Named(Graph):
        def model(self):
            model = super().model()
            for node in model.graph.node:
                node.metadata_props.add(key=MODULE_KEY, value=node.name)
            if folds is not None:
                model.metadata_props.add(key="modelkiln.folds", value=json.dumps(folds))
            return model

    return decoder(layers=1, graph=Named)


def pair(seed=0):
    random = np.random.default_rng(seed)
    return {A: random.normal(0, 0.2, (2, 64)), B: random.normal(0, 0.2, (32, 2))}


def write(folder, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    save_file(pair() if tensors is None else tensors, folder / TENSORS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["v0"]} | settings
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return build(named_decoder().save(root / "bundle"), root / "engine", max_lora_rank=2)


@pytest.fixture
def engine(folder):
    with Engine.load(folder, threads=2) as engine:
        yield engine


def test_an_adapter_is_fitted_to_the_scales_that_the_graph_records(built, tmp_path):
    inputs, outputs = (np.linspace(0.5, 3, size).astype("<f2") for size in (64, 32))
    scales = [base64.b64encode(vector.tobytes()).decode() for vector in (inputs, outputs)]
    graph = named_decoder({"scales": scales, "inputs": {"v0": 0}, "outputs": {"v0": 1}})
    with Engine.load(built(graph, max_lora_rank=2), threads=1) as engine:
        engine.load_adapter("a", write(tmp_path / "a"))
        found = engine.logits(IDS, adapter="a")

    graph.tensors["v0.weight"] += 3 * pair()[B] @ pair()[A] * inputs / outputs[:, None]
    assert error(found, graph.reference(IDS)) < 1e-5


def test_a_graph_that_adapters_cannot_be_matched_to_is_refused_at_build(built):
    wrong = {"scales": ["ADw="], "inputs": {"v0": 0}}
    for graph, kind, message in [
        (decoder(layers=1), UnsupportedError, "which module of the checkpoint 'q0' is"),
        (named_decoder({"rotations": []}), UnsupportedError, "'rotations' folded in"),
        (named_decoder(wrong), DamagedFileError, "inputs of v0 need 64 scales"),
    ]:
        with pytest.raises(kind, match=message):
            built(graph, max_lora_rank=2)


def test_an_engine_without_a_rank_says_how_to_get_one(llama, tmp_path):
    with pytest.raises(InputError, match="--max-lora-rank"):
        llama.load_adapter("a", write(tmp_path))


def test_a_closed_engine_says_so(engine, tmp_path):
    engine.load_adapter("a", write(tmp_path))
    engine.close()
    with pytest.raises(InputError, match="closed"):
        engine.generate(IDS, adapter="a")


REFUSED = {
    "another method": (None, {"peft_type": "IA3"}, "peft_type 'IA3'"),
    "a setting from the future": (None, {"use_next": True}, "sets use_next to True"),
    "a classifier": (None, {"task_type": "SEQ_CLS"}, "sets task_type"),
    "rank as text": (None, {"r": "2"}, "rank of v0 must be a whole number"),
    "another rank": (None, {"r": 1}, r"rank 1, but its lora_A is \[2, 64\]"),
    "no alpha": (None, {"lora_alpha": None}, "alpha of v0 must be a number"),
    "flag as text": (None, {"use_rslora": "false"}, "use_rslora must be true or false"),
    "bad pattern": (None, {"rank_pattern": {"(": 1}}, "bad regular expression"),
    "DoRA without lengths": (None, {"use_dora": True}, "lacks the lora_magnitude_vector of v0"),
    "half a pair": ({A: pair()[A]}, {}, "lacks the lora_B of v0"),
    "nothing": ({}, {}, "holds no tensors"),
    "a stray tensor": (pair() | {"norm.weight": np.ones(4)}, {}, r"holds norm\.weight"),
    "NaN": (pair() | {B: np.full((32, 2), np.nan)}, {}, r"lora_B\.weight holds NaN"),
    "overflow": (pair() | {B: np.full((32, 2), 3e38)}, {}, "v0 overflows"),
    "integers": (pair() | {B: np.ones((32, 2), np.int8)}, {}, "is I8, not a float"),
    "a vision tower": (
        {name.replace("v0", "visual.v0"): values for name, values in pair().items()},
        {},
        "visual.v0, but an engine adapts only its decoder",
    ),
    "a target without tensors": (None, {"target_modules": ["v0", "k0"]}, "targets k0"),
    "tensors without a target": (None, {"exclude_modules": ["v0"]}, "tensors for v0, which"),
}


@pytest.mark.parametrize(("tensors", "settings", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refused_adapter_leaves_the_loaded_one(engine, tmp_path, tensors, settings, message):
    engine.load_adapter("a", write(tmp_path / "good"))
    before = engine.logits(IDS, adapter="a")

    with pytest.raises((DamagedFileError, InputError, UnsupportedError), match=message):
        engine.load_adapter("a", write(tmp_path / "bad", tensors, **settings))

    np.testing.assert_array_equal(engine.logits(IDS, adapter="a"), before)


def test_a_pattern_that_backtracks_for_ever_is_refused(engine, tmp_path, monkeypatch):
    """The second is slow only on the engine's other modules."""
    engine.load_adapter("a", write(tmp_path / "good", target_modules=r"(?!.*vision).*(v|x)0+"))
    monkeypatch.setattr("modelkiln.engine.lora.patterns.MAX_SECONDS", 1)
    endless = "(|)" * 60 + "!"
    for key, value in [("rank_pattern", {endless: 2}), ("target_modules", f"v0|{endless}")]:
        with pytest.raises(InputError, match=f"{CONFIG}, {key} takes over . seconds"):
            engine.load_adapter("a", write(tmp_path / key, **{key: value}))


def test_files_that_are_not_what_they_should_be(engine, tmp_path):
    path = write(tmp_path) / TENSORS
    for data, message in [
        (path.read_bytes()[:-3], "is damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        path.write_bytes(data)
        with pytest.raises(DamagedFileError, match=message):
            engine.load_adapter("a", tmp_path)
    path.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UnsupportedError, match="pickle"):
        engine.load_adapter("a", tmp_path)
    with pytest.raises(InputError, match=r"not a folder with an adapter_config\.json"):
        engine.load_adapter("a", tmp_path / "missing")
    (write(tmp_path / "named") / TENSORS).unlink()
    with pytest.raises(InputError, match=f"named has no {TENSORS}"):
        engine.load_adapter("a", tmp_path / "named")
    (tmp_path / CONFIG).unlink()
    with pytest.raises(InputError, match=r"Name one of these: .*named\.$"):
        engine.load_adapter("a", tmp_path)


def test_an_adapter_that_names_another_model_of_this_shape_draws_a_warning(
    folder, tmp_path, caplog
):
    path = shutil.copytree(folder, tmp_path / "engine") / MANIFEST
    source = {"source": {"origin": {"origin": {"hub_id": "maker/Model-Instruct"}}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | source))
    with Engine.load(path.parent, threads=1) as engine:
        for base in ("mirror/model-instruct", "/data/model", "./model", None, "maker/Model"):
            assert not caplog.text
            engine.load_adapter("a", write(tmp_path / "a", base_model_name_or_path=base))

    assert "trained on maker/Model, and this engine is maker/Model-Instruct" in caplog.text


def test_an_id_is_given_out_again_only_once_nothing_holds_it_and_a_version_never(engine, tmp_path):
    registry = engine._adapters
    registry.load("a", write(tmp_path))
    held = registry.get("a")
    registry.unload("a")
    registry.load("a", tmp_path)
    first = (held.id, held.version)
    assert registry.get("a").id != held.id

    del held
    registry.load("b", tmp_path)

    assert registry.get("b").id == first[0]
    assert len({first[1], registry.get("a").version, registry.get("b").version}) == 3


def test_reloading_while_another_thread_runs_gives_one_version_or_the_other(
    engine, folder, tmp_path
):
    paths, expected = [write(tmp_path / str(seed), pair(seed)) for seed in range(2)], set()
    for path in paths:
        engine.load_adapter("a", path)
        expected.add(engine.logits(tokens(150), adapter="a").tobytes())
    done = threading.Event()

    def reload():
        while not done.is_set():
            for path in paths:
                engine.load_adapter("a", path)

    (thread := threading.Thread(target=reload)).start()
    try:
        found = {engine.logits(tokens(150), adapter="a").tobytes() for _ in range(8)}
    finally:
        done.set()
        thread.join()

    assert found <= expected and len(expected) == 2
    np.testing.assert_array_equal(engine.logits(IDS), logits_of(folder, IDS))


def test_logprobs_and_a_bias_follow_the_adapter(engine, tmp_path):
    engine.load_adapter("a", write(tmp_path))
    done = engine.generate(IDS, adapter="a", max_tokens=4, logprobs=0, logit_bias={3: 100})
    assert done.token_ids == [3] * 4
    logits = (engine.logits(IDS + done.token_ids, adapter=name)[8:-1] for name in ("a", None))
    adapted, plain = (lines[:, 3] - np.logaddexp.reduce(lines, axis=1) for lines in logits)
    found = [each.logprob for each in done.logprobs]
    assert np.abs(found - adapted).max() < 1e-4 < np.abs(found - plain).max()
