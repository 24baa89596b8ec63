"""Vision-language models from the checkpoint to the answer, against transformers."""

import json
import os
import pty
import shutil
from pathlib import Path

import numpy as np
import pytest
from end_to_end import TIMEOUT
from PIL import Image
from vision_checkpoints import FAMILIES, TEXT, write_tiny_vlm
from vision_reference import (
    as_torch,
    greedy_reference,
    load_reference,
    picture,
    processor_inputs,
    prompt_positions,
    question,
)

from modelkiln.engine import Engine, build
from modelkiln.engine.text.tokenizer import Tokenizer
from modelkiln.engine.vision.processor import Processor
from modelkiln.export import export

pytestmark = pytest.mark.torch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES = [picture(90, 200, 1), picture(170, 60, 2), picture(20, 20, 3)]
CHAT = [
    *question("Compare these.", images=2),
    {"role": "assistant", "content": "They differ. " * 14},  # the last image spans two steps
    {"role": "user", "content": [{"type": "text", "text": "And "}, {"type": "image"}]},
]
ANSWER = ("--max-tokens", 6, "--ignore-eos", "--json")


def with_images(messages, images):
    """Each image inside its part, where transformers takes them beside the messages."""
    images = iter(images)

    def filled(content):
        if isinstance(content, str):
            return content
        return [p | {"image": next(images)} if p["type"] == "image" else p for p in content]

    return [message | {"content": filled(message["content"])} for message in messages]


def expected_tokens(checkpoint, messages, images, count=6):
    inputs = processor_inputs(checkpoint, messages, images)
    return greedy_reference(load_reference(checkpoint), inputs, count)[0]


def saved(folder, *names):
    for image, name in zip(IMAGES, names, strict=False):
        image.save(folder / name)
    return names


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda family: (
        root / family if (root / family).exists() else write_tiny_vlm(root / family, family)
    )


@pytest.fixture(scope="module")
def smol_engine(checkpoints, tmp_path_factory):
    root = tmp_path_factory.mktemp("smol")
    return build(export(checkpoints("idefics3"), root / "bundle"), root / "engine")


@pytest.mark.parametrize("dialect", ["onnxruntime", "standard"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_about_several_images_is_that_of_transformers(
    checkpoints, tmp_path, family, dialect
):
    checkpoint = checkpoints(family)
    model, inputs = load_reference(checkpoint), processor_inputs(checkpoint, CHAT, IMAGES)
    bundle = export(checkpoint, tmp_path / "bundle", dialect=dialect)
    messages = with_images(CHAT, IMAGES)

    prepared = Processor(bundle.path, Tokenizer.load(bundle.path)).prepare(messages)
    assert prepared.ids == inputs["input_ids"][0].tolist()
    assert len(prepared.ids) > 256
    assert (
        np.transpose(prepared.positions()[:-1]) == prompt_positions(model, inputs)[..., 0, :]
    ).all()

    logits = model(**as_torch(inputs)).logits[0].detach().numpy()
    chats = [(CHAT, IMAGES), *((question("What?", 1), [image]) for image in IMAGES[:2])]
    chats.append(([{"role": "user", "content": "No image."}], []))
    with Engine.load(build(bundle, tmp_path / "engine"), threads=2) as engine:
        assert np.abs(engine.logits(messages) - logits).max() < 1e-4 * np.abs(logits).max()
        batch = [
            engine.stream(with_images(*each), max_tokens=16, ignore_eos=True) for each in chats
        ]
        for stream, each in zip(batch, chats, strict=True):
            expected, _ = greedy_reference(model, processor_inputs(checkpoint, *each), 16)
            assert [piece.token_ids[0] for piece in stream] == expected


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_run_and_generate_take_several_images(modelkiln, checkpoints, family):
    checkpoint, names = checkpoints(family), saved(modelkiln.folder, "a.png", "my b.png")
    asked = ("Which?", "--image", names[0], "--image", names[1], *ANSWER)
    expected = expected_tokens(checkpoint, question("Which?", 2), IMAGES[:2])
    found = json.loads(modelkiln("run", checkpoint, *asked, "--mode", "fp32").stdout)
    assert found["token_ids"] == expected
    (engine,) = modelkiln.engines()
    limits = json.loads((engine / "plan.json").read_text())["limits"]
    assert limits["max_input_len"] == TEXT["max_position_embeddings"]
    assert json.loads(modelkiln("generate", engine, *asked).stdout) == found


@pytest.mark.parametrize("mode", ["q4", "q4f16"])
def test_a_quantized_model_sees_the_image(checkpoints, tmp_path, monkeypatch, mode):
    from modelkiln.cli.engines import open_engine
    from modelkiln.engine.prompting import Flags

    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path))
    checkpoint, asked = checkpoints("qwen2_vl"), question("What?", 1)
    inputs = processor_inputs(checkpoint, asked, IMAGES[:1])
    expected = load_reference(checkpoint)(**as_torch(inputs)).logits[0].detach().numpy()
    with open_engine(str(checkpoint), mode, Flags(threads=2)) as engine:
        right, wrong = (
            np.linalg.norm(engine.logits(with_images(asked, [image])) - expected)
            for image in (IMAGES[0], picture(90, 200, 9))
        )
    assert right < 0.7 * wrong
    assert [path.name for path in tmp_path.glob("engines/*/vision/*.onnx")] == [
        "vision_encoder_q8w.onnx"
    ]


def test_run_scales_a_phone_photograph_down_and_says_so(modelkiln, tmp_path_factory):
    """With Qwen's published bounds, under which this one would take 15,552 tokens."""
    checkpoint = tmp_path_factory.mktemp("phone")
    write_tiny_vlm(checkpoint, "qwen2_vl", text={"max_position_embeddings": 32768})
    path = checkpoint / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_pixels": 12_845_056}))
    Image.new("RGB", (4032, 3024), "teal").save(modelkiln.folder / "phone.jpg")
    done = modelkiln("run", checkpoint, "What?", "--image", "phone.jpg", *ANSWER)
    assert "--max-image-tokens 15552 keeps" in done.stderr
    assert 1450 < json.loads(done.stdout)["prompt_tokens"] < 1600


def test_a_chat_takes_images_and_encodes_each_once(modelkiln, checkpoints, smol_engine):
    saved(modelkiln.folder, "a.png", "my b.png")
    lines = "One\n/image 'my b.png'\nTwo\n/image a.png\n/clear\nThree\n"
    done = modelkiln("run", smol_engine, "--image", "a.png", *ANSWER, stdin=lines)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    reply = {"role": "assistant", "content": answers[0]["text"].removeprefix(" ")}
    chats = [
        (question("One", 1), IMAGES[:1]),
        ([*question("One", 1), reply, *question("Two", 1)], IMAGES[:2]),
        (question("Three"), []),
    ]
    expected = [expected_tokens(checkpoints("idefics3"), *chat) for chat in chats]
    assert [answer["token_ids"] for answer in answers] == expected
    assert done.stderr.count("tokens ...") == 2


def test_a_bad_image_ends_only_a_piped_chat(modelkiln, smol_engine):
    command, lines = ("run", smol_engine, *ANSWER), "/image absent.png\nHi\n"
    assert "absent.png" in modelkiln(*command, stdin=lines, status=2).stderr
    ours, theirs = pty.openpty()
    os.write(ours, f"{lines}\x04".encode())
    with modelkiln.start(*command, stdin=theirs) as process:
        stdout, stderr = process.communicate(timeout=TIMEOUT)
    os.close(ours)
    os.close(theirs)
    assert (process.returncode, len(json.loads(stdout)["token_ids"])) == (0, 6)
    assert "error: Cannot read the image 'absent.png'" in stderr


def test_a_bad_image_is_found_before_any_download(modelkiln, empty_hub, tmp_path_factory):
    modelkiln.environment |= empty_hub.variables | {"HF_HOME": str(tmp_path_factory.mktemp("hub"))}
    url = f"{empty_hub.variables['HF_ENDPOINT']}/photo.jpg"
    assert "absent.png" in modelkiln.refuses("run", "kiln/model", "--image", "absent.png")
    assert "is a URL" in modelkiln.refuses("run", "kiln/model", "Hi", "--image", url)
    assert "--raw" in modelkiln.refuses("run", "kiln/model", "Hi", "--image", "a.png", "--raw")
    assert empty_hub.requests == []


def test_a_text_model_refuses_an_image_before_any_stage(modelkiln, chat_model, chat_engine):
    (name,) = saved(modelkiln.folder, "a.png")
    assert "takes only text" in modelkiln.refuses("run", chat_model, "w1", "--image", name)
    assert "takes only text" in modelkiln.refuses("generate", chat_engine, "w1", "--image", name)
    assert "takes only text" in modelkiln("run", chat_engine, stdin="/image a.png", status=2).stderr


def test_a_bad_preprocessor_config_is_found_in_the_checkpoint(modelkiln, checkpoints):
    path = shutil.copytree(checkpoints("qwen2_vl"), modelkiln.folder / "model")
    path /= "preprocessor_config.json"
    path.write_text('{"do_center_crop": true}')
    assert f"{path} sets do_center_crop" in modelkiln.refuses("run", path.parent, "Hi")


@pytest.fixture
def photograph():
    import skimage

    return Path(skimage.data_dir) / "rocket.jpg"


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm_describes_a_photograph(modelkiln, photograph):
    modelkiln.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    asked = ("Describe this.", "--image", photograph, "--max-image-tokens", 64, "--max-tokens", 60)
    done = modelkiln("run", SMOLVLM, *asked)
    assert "rocket" in done.stdout.lower()
    assert "Running q4 on cpu" in done.stderr
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not {"torch", "transformers"} & imported


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm_gives_the_tokens_of_transformers(modelkiln, photograph):
    from vision_reference import load_processor

    from modelkiln.export.checkpoint import locate

    image, asked = Image.open(photograph), question("Describe this.", 1)
    checkpoint = locate(SMOLVLM, prefer_cached=True).folder
    processor = load_processor(checkpoint)
    text = processor.apply_chat_template(asked, add_generation_prompt=True)
    ours = Processor(checkpoint, Tokenizer.load(checkpoint))
    prepared = ours.prepare(with_images(asked, [photograph]))
    tiles = [feeds["pixel_values"] for feeds in ours.tiling.feeds(prepared.pictures[0].image)]
    inputs = processor(text=text, images=[image], return_tensors="np")
    assert prepared.ids == inputs["input_ids"][0].tolist()
    assert np.array_equal(np.concatenate(tiles, axis=1), inputs["pixel_values"])

    # Both encode the overview alone, in place of those 13 tiles.
    inputs = processor(text=text, images=[image], size={"longest_edge": 512}, return_tensors="np")
    flags = ("--mode", "fp32", "--max-image-tokens", 64, "--max-tokens", 24, "--ignore-eos")
    found = modelkiln.json("run", SMOLVLM, "Describe this.", "--image", photograph, *flags)
    assert found["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert found["token_ids"] == greedy_reference(load_reference(checkpoint), inputs, 24)[0]
