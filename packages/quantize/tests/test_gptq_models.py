"""--method gptq and --target-size on whole graphs, judged in stock onnxruntime."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import gptq_graphs as graphs
import numpy as np
import onnx
import pytest
from gptq_graphs import WIDTH, WORDS, correlated, divergence
from onnx import numpy_helper
from quantize_graphs import Result, attributes, contents, error, module, run

from modelkiln.contract import DamagedFileError, InputError, UnsupportedError, progress
from modelkiln.quantize import quantize
from modelkiln.quantize.gptq import data, handover, layers, sensitivity, walk
from modelkiln.quantize.running.decoder import Decoder
from modelkiln.quantize.source import open_source

UNSEEN = correlated(200, WIDTH, 2)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/gptq"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return graphs.language_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def samples(tmp_path):
    np.savez(tmp_path / "samples.npz", x=correlated(512, WIDTH, 1).reshape(4, 128, WIDTH))
    return tmp_path / "samples.npz"


def made(source, output, mode="q4", **options):
    return Result(quantize(source, output, mode, **{"threads": 1} | options), mode)


def size(result):
    return sum(path.stat().st_size for path in result.path.parent.glob("*.onnx*"))


def least_size(source, output, **options):
    with pytest.raises(InputError, match=r"needs [\d,]+\. Give at least that") as refusal:
        made(source, output, target_size="1kB", **options)
    return int(str(refusal.value).split("needs ")[1].split(".")[0].replace(",", ""))


def formats(result):
    found = ((module(node), attributes(node)) for node in result.nodes("MatMulNBits"))
    return {name: (given["bits"], given["block_size"]) for name, given in found}


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {}),
        (False, {"head_bits": 4}),
        (True, {"mode": "q4f16", "is_symmetric": False, "block_size": 16}),
    ],
)
def test_on_its_own_text_a_model_loses_far_less_than_by_rtn(tied, options, tmp_path):
    source = graphs.language_model(tmp_path / "source", tied) / "model.onnx"
    plain = made(source, tmp_path / "rtn", **options)
    ours = made(source, tmp_path / "gptq", method="gptq", **options)
    assert formats(ours) == formats(plain)
    assert size(ours) == size(plain)
    assert divergence(source, ours.path) < 0.7 * divergence(source, plain.path)


def test_a_graph_of_one_sequence_samples_one_text_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "SAMPLED_TEXTS", 16)
    source = graphs.language_model(tmp_path / "source", batch=1)
    made(source, tmp_path / "out", method="gptq")
    opened = open_source(source)
    ids = data.Texts(opened, opened.parts["model"], 1).sampled()
    assert len({text.tobytes() for text in ids}) == 16
    assert (ids[1::2, 0] == 1).all()  # the start token


def test_the_recorded_folds_give_back_the_sources_weights(tiny, tmp_path):
    result = made(tiny, tmp_path / "out", method="gptq")
    source = {t.name: t for t in onnx.load(tiny / "model.onnx").graph.initializer}
    inputs, outputs = result.folds("inputs"), result.folds("outputs")
    assert sorted(outputs) == ["up0", "up1"]
    for node in result.nodes("MatMulNBits"):
        if (name := module(node)) in inputs:
            weight = result.weight(node) / inputs[name] * np.c_[outputs.get(name, 1)]
            original = numpy_helper.to_array(source[name]).T
            for axis in (0, 1):  # each column and each row has its old size
                slopes = (weight * original).sum(axis) / np.square(original).sum(axis)
                np.testing.assert_allclose(slopes, 1, atol=0.07, err_msg=name)
    assert all(np.abs(scales - 1).max() > 0.1 for scales in (inputs["gate0"], outputs["up0"]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_graph_without_tokens_calibrates_on_arrays(dtype, samples, tmp_path):
    source, x = graphs.network(dtype).save(tmp_path / "source/model.onnx"), UNSEEN.astype(dtype)
    plain = made(source, tmp_path / "rtn")
    ours = made(source, tmp_path / "gptq", method="gptq", calibration=samples)
    expected = run(source, x=x)
    assert error(run(ours.path, x=x), expected) < 0.6 * error(run(plain.path, x=x), expected)


def test_later_linears_make_up_for_earlier_ones(samples, tmp_path, monkeypatch):
    source = graphs.network().save(tmp_path / "source/model.onnx")
    options = {"method": "gptq", "calibration": samples, "overrides": {"down*": "q8w"}}
    ours = made(source, tmp_path / "ours", **options)
    moments = layers._moments
    monkeypatch.setattr(layers, "_moments", lambda s, w, exact, _: moments(s, w, exact, exact))
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "other"))
    alone, expected = made(source, tmp_path / "alone", **options), run(source, x=UNSEEN)
    errors = [error(run(result.path, x=UNSEEN), expected) for result in (ours, alone)]
    assert errors[0] < 0.9 * errors[1]


def test_the_taken_branch_of_an_if_is_calibrated(tmp_path):
    source = graphs.behind_if(graphs.network()).save(tmp_path / "source/model.onnx")
    np.savez(file := tmp_path / "x.npz", x=correlated(512, WIDTH, 1)[None], flag=[[False]])
    plain = made(source, tmp_path / "rtn")
    ours = made(source, tmp_path / "gptq", method="gptq", calibration=file)
    feed = {"x": UNSEEN, "flag": np.array([True])}
    expected = run(source, **feed)
    assert error(run(ours.path, **feed), expected) < 0.6 * error(run(plain.path, **feed), expected)

    np.savez(file, x=np.stack([UNSEEN] * 2), flag=[[False], [True]])
    with pytest.raises(UnsupportedError, match="cannot be calibrated"):
        made(source, tmp_path / "both", method="gptq", calibration=file)


def test_text_and_ids_from_files(tiny, tmp_path, monkeypatch, capsys):
    source = shutil.copytree(tiny, tmp_path / "source")
    graphs.add_tokenizer(source)
    monkeypatch.setattr(Decoder, "sample", lambda *_: pytest.fail("it sampled"))
    ids = np.random.default_rng(0).integers(WORDS, size=(100, graphs.LENGTH))
    (tmp_path / "text.txt").write_text(" ".join(f"w{n}" for n in ids.flat))
    np.savez(tmp_path / "ids.npz", input_ids=ids)
    plain = divergence(tiny / "model.onnx", made(source, tmp_path / "rtn").path)
    for name, used in (("text.txt", "1,536 of the 2,400"), ("ids.npz", "2,400 of the 2,400")):
        with progress.shown():
            ours = made(source, tmp_path / name[:3], method="gptq", calibration=tmp_path / name)
        assert f"Calibrating on {used} tokens" in capsys.readouterr().err
        assert divergence(tiny / "model.onnx", ours.path) < 0.7 * plain


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "only 0 tokens"),
        ("w1 w2", "only 2 tokens"),
        ({"input_ids": [[1, WORDS]] * 32}, f"from 1 to {WORDS}, but the model has {WORDS} tokens"),
        ({"input_ids": [[1, 2]]}, "only 2 tokens"),
        ({"input_ids": [[1] * 99]}, f"99 tokens. Cut them into rows of at most {graphs.LENGTH}"),
        ({"input_ids": [[0.5]]}, "only input_ids"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 0]]}, "no padding"),
        ({"x": [[1]]}, "only input_ids"),
    ],
)
def test_bad_calibration_files_are_refused(content, message, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    graphs.add_tokenizer(source)
    if isinstance(content, str):
        (file := tmp_path / "a.txt").write_text(content)
    else:
        np.savez(file := tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=message):
        made(source, tmp_path / "out", method="gptq", calibration=file)
    assert not (tmp_path / "out").exists()


def test_a_graph_of_a_fixed_length_needs_a_text_and_gets_windows_of_that_length(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    graphs.add_tokenizer(source)
    model = onnx.load(source / "model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 200
    onnx.save(model, source / "model.onnx")
    with pytest.raises(InputError, match="takes exactly 200 tokens, so it cannot sample"):
        made(source, tmp_path / "out", method="gptq")
    (file := tmp_path / "a.txt").write_text("w1 w2 w3 " * 150)
    opened = open_source(source)
    found = data.Texts(opened, opened.parts["model"], 1).data(file)
    assert [feed["input_ids"].shape for feed in (*found.feeds, found.probe)] == [(2, 200), (1, 200)]


def test_what_cannot_be_calibrated_is_refused(samples, tmp_path):
    graph = graphs.network()
    source = graph.save(tmp_path / "source/model.onnx")
    with pytest.raises(InputError, match=r"no language model.*Give --calibration"):
        made(source, tmp_path / "out", method="gptq")
    np.savez(huge := tmp_path / "huge.npz", x=UNSEEN[None] * 1e30)
    with pytest.raises(UnsupportedError, match="input of up0 holds NaN or infinity"):
        made(source, tmp_path / "out", method="gptq", calibration=huge)
    graph.tensors["down1"][3, 5] = np.nan
    source = graph.save(tmp_path / "nan/model.onnx")
    with pytest.raises(DamagedFileError, match="'down1' holds NaN or infinity in output channel 5"):
        made(source, tmp_path / "out", method="gptq", calibration=samples)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_a_budget_goes_to_the_weights_that_matter(method, samples, tmp_path):
    source = graphs.network(gains=(0.01, 1, 0.01)).save(tmp_path / "source/model.onnx")
    options = {"method": method, "calibration": samples}
    least = least_size(source, tmp_path / "out", **options)
    errors, expected = [], run(source, x=UNSEEN)
    for spare in (0, 9000):  # which is enough for two matrices of 8,192 values at 8 bits
        result = made(source, tmp_path / "out", target_size=least + spare, **options)
        assert size(result) <= least + spare
        errors.append(error(run(result.path, x=UNSEEN), expected))
    assert {name for name, (bits, _) in formats(result).items() if bits == 8} == {"up1", "down1"}
    assert errors[1] < errors[0] / 4


def test_a_budget_keeps_to_the_other_options(tiny, tmp_path):
    options = {"block_size": 64, "head_bits": 4, "overrides": {"up1": "q4", "o0": "fp32"}}
    result = made(tiny, tmp_path / "out", method="gptq", target_size="1MB", **options)
    wide = dict.fromkeys(["gate0", "up0", "down0", "o1", "gate1", "down1"], (8, 64))
    assert formats(result) == wide | {"up1": (4, 64), "lm_head": (4, 64)}


def test_a_budget_keeps_the_head_at_8_bits_only_if_that_was_asked(tiny, tmp_path):
    for options, bits in (({}, 4), ({"head_bits": 8}, 8)):
        least = float(least_size(tiny, tmp_path / "out", **options))
        result = made(tiny, tmp_path / f"out{bits}", target_size=least, **options)
        assert formats(result)["lm_head"][0] == bits


def test_a_budget_counts_a_float16_weight_at_two_bytes_a_value(samples, tmp_path):
    source = graphs.network().save(tmp_path / "source/model.onnx")
    options = {"calibration": samples, "overrides": {"up*": "fp16"}}
    least = least_size(source, tmp_path / "out", **options)
    result = made(source, tmp_path / "out", target_size=least, **options)
    assert 0.85 * least < size(result) <= least


def test_a_budget_with_nothing_to_choose_is_refused_before_sampling(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Decoder, "sample", lambda *_: pytest.fail("it sampled"))
    with pytest.raises(InputError, match="no weight to choose a format for"):
        made(tiny, tmp_path / "out", target_size="1MB", overrides={"*": "q8w"})


class Killed(BaseException):
    pass


@pytest.mark.parametrize("step", [layers.Layers, sensitivity.Sensitivity])
def test_a_stopped_run_resumes_to_the_same_bytes(step, tiny, tmp_path, monkeypatch, capsys):
    options, calls, work = {"method": "gptq", "target_size": "80kB"}, [], step._round

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == stop:
            raise Killed
        return work(*arguments)

    monkeypatch.setattr(step, "_round", counted)
    monkeypatch.setattr(walk, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(handover, "MOST_PROBES", 3)  # so that some hand over before the stop
    stop = 0
    made(tiny, tmp_path / "whole", threads=2, **options)
    whole, stop = len(calls), len(calls) + 5

    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "other"))
    with pytest.raises(Killed):
        made(tiny, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(Decoder, "sample", lambda *_: pytest.fail("it sampled again"))
    with progress.shown():
        made(tiny, tmp_path / "out", **options)
    assert "resuming at" in capsys.readouterr().err
    assert len(calls) == 2 * whole + 1
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_the_cache_follows_content_and_is_shared_safely(samples, cache, tmp_path):
    source = graphs.network().save(tmp_path / "source/model.onnx")

    def weights(name):
        result = made(source, tmp_path / name, method="gptq", calibration=samples)
        return json.dumps({key: array.tolist() for key, array in result.tensors.items()})

    with ThreadPoolExecutor(2) as pool:
        (first,) = set(pool.map(weights, "ab"))
    (entry,) = cache.iterdir()
    (entry / "matrix-2.npz").write_bytes(b"PK")
    with pytest.raises(DamagedFileError, match="Run the command again"):
        weights("c")
    assert weights("c") == first

    os.utime(entry, (0, 0))
    np.savez(samples, x=UNSEEN[None])
    assert weights("d") != first
    assert not entry.exists()  # it had not been used for a week
