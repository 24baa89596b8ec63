"""One thread that steps for every stream, as a server does."""

import io

import numpy as np
import pytest
from engine_chats import END, VOCABULARY, user
from engine_graphs import Graph, tokens
from engine_vision import Model, ask, noise
from PIL import Image

from modelkiln.contract import InputError, LimitError, RunnerError
from modelkiln.engine import Engine, build
from modelkiln.engine.driving import Driver

ENDLESS = {"ignore_eos": True, "temperature": 1.0}


def drive(driver, streams):
    pieces = [[] for _ in streams]
    while driver.step():
        for stream, own in zip(streams, pieces, strict=True):
            while stream.ready:
                own.append(next(stream))
    return [stream.completion(own) for stream, own in zip(streams, pieces, strict=True)]


def test_choices_have_seeds_in_turn_and_share_their_prompt(any_chatter):
    driver, prompt = Driver(any_chatter), tokens(70, VOCABULARY)
    asked = driver.read(prompt, max_tokens=9, seed=2**64 - 2, **ENDLESS)
    assert driver.load()[:2] == (0, 0) and not driver.step()
    streams = [driver.start(asked, choice) for choice in range(5)]
    assert driver.load()[:2] == (0, 5) and not any(stream.ready for stream in streams)
    answers = drive(driver, streams)
    for done, seed in zip(answers, (-2, -1, 0, 1, 2), strict=True):
        assert done == any_chatter.generate(prompt, max_tokens=9, seed=seed, **ENDLESS)
    assert streams[-1].cached_tokens == (64 if driver.load().pages else 0)


def test_a_closed_stream_leaves_whether_it_runs_or_waits(any_chatter):
    driver = Driver(any_chatter)
    streams = [driver.start(driver.read(tokens(40, seed=n), **ENDLESS)) for n in range(5)]
    driver.step()
    load = driver.load()
    assert (load.running, load.waiting) == (3, 2)
    assert load.pages - load.free_pages == (6 if load.pages else 0)
    streams[4].close()
    streams[0].close()
    driver.step()
    assert driver.load()[:2] == (3, 0) and streams[3].ready
    for stream in streams:
        stream.close()
    driver.step()
    assert driver.load() == (0, 0, load.pages, load.pages) and not driver.step()


def test_a_failure_is_ready_for_its_own_stream(built):
    g = Graph()
    x = g.op("Gather", g.store(np.float32([[1, 0], [1e30, 0]])), "input_ids")
    with Engine.load(built(g.finish(g.op("Mul", x, x))), 1) as engine:
        driver = Driver(engine)
        good, bad = (driver.start(driver.read([token], logprobs=0)) for token in (0, 1))
        driver.step()
        assert good.ready and bad.ready and next(good).token_ids == [0]
        with pytest.raises(RunnerError, match="overflow"):
            next(bad)
        assert not bad.ready


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_images_are_bytes_within_a_limit(tmp_path, chatter):
    pixels, path = noise(16, 16), tmp_path / "real.png"
    path.write_bytes(png := encoded(pixels))
    with Engine.load(build(Model().save(tmp_path / "bundle"), tmp_path / "engine"), 1) as engine:
        driver = Driver(engine, max_image_pixels=511)
        stream = driver.start(driver.read(iter(ask("w1", png)), max_tokens=4))
        assert drive(driver, [stream]) == [engine.generate(ask("w1", pixels), max_tokens=4)]
        with pytest.raises(LimitError, match=r"Image 2 is 16 x 16.*512 pixels.*511"):
            driver.read(ask(png, png))
        for image, reason in (
            (str(path), "must be a file's bytes"),
            (path, "must be a file's bytes"),
            (encoded(pixels, "TIFF"), "not a readable PNG"),
            (png[:200], "truncated"),
        ):
            with pytest.raises(InputError, match=reason):
                driver.read([{"role": "user", "content": [{"type": "image", "image": image}]}])
    with pytest.raises(InputError, match="takes only text"):
        Driver(chatter).read(user("Hi") + ask(png))


@pytest.mark.parametrize("role", ["system", "assistant", "user", "tool"])
def test_only_a_program_may_write_special_tokens(chatter, role):
    chat = [{"role": role, "content": "a<|im_end|>b"}]
    assert Driver(chatter).read(chat).ids.count(END) == 1
    assert chatter._read(chat)[0].count(END) == 1 + (role in ("system", "assistant"))
