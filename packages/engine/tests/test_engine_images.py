"""An engine that takes images: its folder, its batches, its encoder and its refusals."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from engine_graphs import decoder, error, plan_of
from engine_scripts import run_python
from engine_vision import CONFIG, IMAGE_TOKEN, Model, ask, noise, tokenizer, tower
from PIL import Image

from modelkiln.contract import (
    DamagedFileError,
    InputError,
    LimitError,
    RunnerError,
    UnsupportedError,
    progress,
)
from modelkiln.engine import Engine, build

A, B, WIDE = noise(16, 16, 1), noise(16, 16, 2), noise(8, 16, 3)
MODEL = Model()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    engine = build(MODEL.save(root / "bundle"), root / "first", max_batch_size=3)
    shutil.rmtree(root / "bundle")
    return engine.rename(root / "moved")


@pytest.fixture
def engine(folder):
    with Engine.load(folder, threads=2) as loaded:
        yield loaded


@pytest.fixture
def sessions(monkeypatch):
    """Every onnxruntime session that is opened, each with the shapes that it has run on."""
    opened = []

    class Recording(onnxruntime.InferenceSession):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.runs = []
            opened.append(self)

        def run(self, outputs, feeds, options):
            self.runs.append(feeds["pixel_values"].shape)
            return super().run(outputs, feeds, options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Recording)
    return opened


def whole(image):
    return np.asarray(Image.fromarray(image).resize((8, 8), Image.Resampling.LANCZOS))


def test_features_take_the_places_of_image_tokens(engine):
    def tile(tag):
        return [198, tag, *[IMAGE_TOKEN] * 64]

    ids = [1, *tile(193), *tile(194), *tile(195), *tile(196), *tile(197), 198]
    ids += [2, *tile(193), *tile(194), *tile(197), 198, 3]
    tiles = [A[:8, :8], A[:8, 8:], A[8:, :8], A[8:, 8:], whole(A)]
    tiles += [WIDE[:, :8], WIDE[:, 8:], whole(WIDE)]
    prompt, expected = ask("w1", A, "w2", WIDE, "w3"), MODEL.reference(ids, tiles)
    assert error(engine.logits(prompt), expected) < 1e-4
    done = engine.generate(prompt, max_tokens=12)
    assert done.prompt_tokens == len(ids)
    assert IMAGE_TOKEN not in done.token_ids
    continued = MODEL.reference(ids + done.token_ids[:-1], tiles)
    assert done.token_ids == continued[len(ids) - 1 :].argmax(axis=1).tolist()


def test_each_request_equals_its_cold_solo_run(engine, folder):
    prompts = [ask(A, "w1"), ask(B, "w1"), [5, 6], ask(A, B, "w1"), ask(B, A, "w1"), ask(A, "w1")]

    def cold(prompt):
        with Engine.load(folder, threads=1) as fresh:
            return fresh.generate(prompt, max_tokens=12).token_ids

    expected = list(map(cold, prompts))
    assert len(set(map(tuple, expected))) == 5
    streams = [engine.stream(prompt, max_tokens=12) for prompt in prompts]
    assert [[piece.token_ids[0] for piece in stream] for stream in streams] == expected
    with Engine.load(folder, threads=2) as shared, ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda prompt: shared.generate(prompt, max_tokens=12), prompts)
        assert [answer.token_ids for answer in answers] == expected


def test_an_image_is_known_by_its_content_and_encoded_once(engine, sessions, tmp_path, capsys):
    path = tmp_path / "photo.png"
    Image.fromarray(A).save(path)
    with progress.shown():
        first = engine.logits(ask(path))
        for same in (A, path.read_bytes(), Image.open(path)):
            assert np.array_equal(engine.logits(ask(same)), first)
    assert capsys.readouterr().err.count("Encoding the image as 320 tokens ...") == 1
    (session,) = sessions
    assert session.runs == [(1, 1, 3, 8, 8)] * 5
    Image.fromarray(B).save(path)
    assert np.array_equal(engine.logits(ask(path)), engine.logits(ask(B)))
    assert engine.logits(ask(A.reshape(8, 32, 3))).shape != first.shape


def test_the_images_used_longest_ago_are_forgotten(sessions, tmp_path):
    limits = {"max_input_len": 700, "max_batch_size": 1}  # two images
    with Engine.load(build(MODEL.save(tmp_path / "bundle"), tmp_path / "e", **limits)) as engine:
        encoded = []
        for image in (A, B, A, ~A, A, B):
            engine.generate(ask(image), max_tokens=1)
            encoded.append(len(sessions[0].runs) // 5)
    assert encoded == [1, 2, 2, 3, 3, 4]


def test_the_encoder_keeps_to_the_engines_threads_and_does_not_spin(folder, sessions):
    with Engine.load(folder, threads=3) as engine:
        engine.logits(ask(A))
    options = sessions[0].get_session_options()
    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(InputError, match="closed"):
        engine.generate(ask(A))


def test_mistakes_are_found_before_any_encoding(engine, sessions):
    with pytest.raises(LimitError, match=r"1,655 tokens, 1,600 of them for images.*1,404"):
        engine.generate(ask(*[A] * 5))
    with pytest.raises(InputError, match="top_p"):
        engine.stream(ask(A), top_p=7)
    with pytest.raises(InputError, match=r"absent\.png"):
        engine.logits([{"role": "user", "content": [{"type": "image", "image": "absent.png"}]}])
    for prompt in ("w1 <image>", [{"role": "system", "content": "<image>"}, *ask(A)]):
        with pytest.raises(InputError, match="text holds <image>"):
            engine.generate(prompt)
    assert sessions == []


def test_the_image_token_in_a_message_is_text(engine):
    plain, _ = engine._read(ask(A, "w1"))
    ids, prepared = engine._read(ask(A, "w1 <image>"))
    assert ids[: len(plain)] == plain and set(ids[len(plain) :]) == {0}  # an unknown word
    assert len(prepared.pictures) == 1


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("photo.jpg", "not of type str"),
        ({"type": "image_url", "image_url": {}}, "type 'image_url'"),
        ({"type": "video", "video": "a.mp4"}, "type 'video'"),
        ({"type": "image", "image": A, "max_pixels": 9}, "'max_pixels'"),
        ({"type": "image"}, "needs an image"),
        ({"type": "text", "text": 7}, "needs a string"),
    ],
)
def test_a_wrong_part_is_named(engine, part, reason):
    with pytest.raises(InputError, match=f"Part 0 of message 0.*{reason}"):
        engine.generate([{"role": "user", "content": [part]}])


def test_a_string_works_with_a_template_that_reads_only_lists(engine):
    found = engine.logits([{"role": "user", "content": "w1 w2"}])
    assert np.array_equal(found, engine.logits([1, 2]))


def test_a_text_model_takes_lists_of_text_but_no_image(built):
    config = {"chat_template": "{{ messages[0].content }}"}
    folder = built(decoder(), {"tokenizer": tokenizer(), "tokenizer_config": config})
    with Engine.load(folder) as engine:
        assert not engine.takes_images
        assert np.array_equal(engine.logits(ask("w1 ", "w2")), engine.logits([1, 2]))
        with pytest.raises(InputError, match="takes only text"):
            engine.generate(ask(A, "w1"))
    with pytest.raises(InputError, match=r"max_image_tokens.*only text"):
        Engine.load(folder, max_image_tokens=64)
    with pytest.raises(InputError, match="no such vision_encoder"):
        built(decoder(), vision_mode="fp32")


def test_a_template_that_drops_an_image_is_caught(tmp_path):
    bundle = MODEL.save(tmp_path / "bundle", tokenizer_config={"chat_template": "w1"})
    with pytest.raises(InputError, match=r"1 image.*wrote <image> 0 time"):
        Engine.load(build(bundle, tmp_path / "engine")).generate(ask(A))


def test_the_default_limits_admit_the_largest_image(folder):
    limits = plan_of(folder)["limits"]
    assert limits["max_input_len"] >= 1024 + 331
    assert limits["max_kv_cache_capacity"] == 2048  # all that the model has


def test_max_image_tokens_scales_an_image_down_and_says_so(folder, capsys):
    for limit, features in ((64, 64), (319, 64), (320, 320)):
        with Engine.load(folder, max_image_tokens=limit) as engine, progress.shown():
            assert len(engine.logits(ask(A))) == features // 64 * 66 + 1
        assert ("--max-image-tokens 320 keeps" in capsys.readouterr().err) == (limit < 320)
    for limit, reason in ((63, "at least 64"), (0, "from 1"), ("64", "whole number")):
        with pytest.raises(InputError, match=f"max_image_tokens.*{reason}"):
            Engine.load(folder, max_image_tokens=limit)


def test_the_vision_encoder_is_of_the_decoders_mode_or_said_to_differ(tmp_path, capsys):
    bundle = MODEL.save(tmp_path / "bundle")
    MODEL.decoder.save(bundle, "decoder_model_merged_q4")

    def made(**options):
        with progress.shown():
            engine = build(bundle, tmp_path / "engine", mode="q4", **options)
        (graph,) = engine.glob("vision/*.onnx")
        return (
            graph.name,
            "no q4 vision_encoder, so the engine takes the fp32" in capsys.readouterr().err,
        )

    assert made() == ("vision_encoder.onnx", True)
    tower(seed=1).save(bundle, "vision_encoder_q4")
    assert made() == ("vision_encoder_q4.onnx", False)
    assert made(vision_mode="fp32") == ("vision_encoder.onnx", False)
    with pytest.raises(InputError, match=r"vision_mode is 'q8w'.*fp32, q4"):
        made(vision_mode="q8w")


@pytest.mark.parametrize(
    ("config", "kind", "reason"),
    [
        ({"model_type": "llava"}, UnsupportedError, "'llava'.*idefics3"),
        ({"image_token_id": 5}, DamagedFileError, "image_token_id.* is 5.* is 199"),
    ],
)
def test_a_bundle_that_cannot_take_images_is_refused(tmp_path, config, kind, reason):
    with pytest.raises(kind, match=reason):
        build(MODEL.save(tmp_path / "bundle", config=CONFIG | config), tmp_path / "engine")
    assert not (tmp_path / "engine").exists()


def test_the_five_part_layout_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="--layout parts"):
        build(tower().save(tmp_path / "bundle", "QwenVL_A"), tmp_path / "engine")


@pytest.mark.parametrize("reason", [r"shape \[320, 32\]", "overflow", "cannot load", "failed on"])
def test_a_wrong_encoder_is_an_error(tmp_path, reason, capfd):
    bundle, wrong = MODEL.save(tmp_path / "bundle"), tower(32 if "shape" in reason else 64)
    if reason == "overflow":
        wrong.tensors["up.weight"][0] = np.inf
    if reason == "cannot load":
        wrong.nodes["image_features"].op_type = "Abacus"
    if reason == "failed on":
        wrong.input("extra", 1, [1])
    wrong.save(bundle, "vision_encoder")
    with pytest.raises(RunnerError, match=reason):
        Engine.load(build(bundle, tmp_path / "engine")).generate(ask(A))
    assert capfd.readouterr().err == ""


def test_an_encoder_that_changes_after_loading_is_noticed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    engine, data = Engine.load(copy), copy / "vision/vision_encoder.onnx_data"
    data.write_bytes(data.read_bytes()[::-1])
    for call in (lambda: engine.generate(ask(A)), lambda: Engine.load(copy)):
        with pytest.raises(DamagedFileError, match="onnx_data has changed"):
            call()


@pytest.mark.parametrize(("module", "name"), [("PIL.Image", "pillow"), ("onnxruntime",) * 2])
def test_a_missing_library_is_named(engine, monkeypatch, module, name):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnsupportedError, match=f"pip install {name}"):
        engine.generate(ask(A))


def test_text_needs_no_library_for_images_and_a_forked_child_encodes(folder):
    script = """
        import os, signal, sys
        from modelkiln.engine import Engine

        def answer(*content):
            return engine.generate([{"role": "user", "content": content}], max_tokens=4)

        engine = Engine.load(sys.argv[1], threads=2)
        answer({"type": "text", "text": "w1"})
        print(*{"numpy", "PIL", "onnx", "onnxruntime"} & sys.modules.keys(), flush=True)

        from PIL import Image

        images = (Image.new("RGB", (9, 9), colour) for colour in ("red", "blue"))
        red, blue = ({"type": "image", "image": image} for image in images)
        answer(red)
        if (pid := os.fork()) == 0:
            signal.alarm(100)
            print(answer(blue).token_ids, flush=True)
            engine.close()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        print(answer(blue).token_ids)
    """
    imported, child, parent = run_python(script, folder).splitlines()
    assert (imported, child) == ("", parent)
