"""What to run: the user's text, images or arrays, and otherwise a paragraph and a drawing."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.cli.verify.feeds import plain_sample
from modelkiln.cli.verify.graphs import PAST
from modelkiln.cli.verify.material import CONTINUATION, PARAGRAPH, QUESTION, Request, drawing
from modelkiln.cli.verify.recording import Sample
from modelkiln.cli.verify.subjects import Subject
from modelkiln.cli.verify.tapped import inputs_of
from modelkiln.contract import InputError, LimitError, UnsupportedError
from modelkiln.contract.bundle import FIVE_PARTS, VISION
from modelkiln.contract.configs import context_of, setting
from modelkiln.contract.images import load_image, normalise, resize
from modelkiln.contract.onnx_feeds import read_inputs
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.textfiles import read_json
from modelkiln.engine.prompting import user_message
from modelkiln.engine.text.tokenizer import Tokenizer
from modelkiln.engine.vision.processor import Picture, Prepared, Processor
from modelkiln.engine.vision.qwen2_vl import Qwen2VL
from modelkiln.engine.vision.settings import BICUBIC, Configs, Settings

CACHED_STEPS = 16
_PREFILL = 64  # tokens of the default text: more than a page of an engine's cache
_IMAGE_TOKENS = 64


@dataclass(frozen=True)
class _Decoder:
    folder: Path  # that has the config and the tokenizer
    tokenizer: Tokenizer | None
    vocabulary: int
    longest_prompt: int
    longest: int

    def encode(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise InputError(
                f"{self.folder} has no tokenizer.json, so it cannot take text. "
                "Give token ids as input_ids with --inputs."
            )
        return self.tokenizer.encode(text)

    def stock(self, text: str, count: int) -> list[int]:
        """`count` ids of our own text. With no tokenizer they are random."""
        if self.tokenizer is None:
            return list(map(int, np.random.default_rng(count).integers(0, self.vocabulary, count)))
        return [token % self.vocabulary for token in islice(cycle(self.encode(text)), count)]


def make_sample(subject: Subject, source: Path, request: Request) -> Sample:
    """`source` lends its config and tokenizer to a subject that has none."""
    folder = subject.folder if (subject.folder / "config.json").exists() else source
    if subject.plan is None and len(subject.graphs) == 1:
        (path,) = subject.graphs.values()
        inputs = inputs_of(load_model(path, skim=True).graph)
        if not any(name.startswith(PAST) for name in inputs):
            traced = subject.options.get("trace", {})
            return plain_sample(inputs, traced.get("sizes", {}), folder, request)
    decoder = _decoder(subject, folder)
    if VISION in subject.graphs or FIVE_PARTS[0] in subject.graphs:
        if request.inputs is not None:
            raise InputError("A vision-language model takes --prompt and --image, not --inputs.")
        make = _chat if VISION in subject.graphs else _five_parts
        return make(subject, decoder, request)
    if request.images:
        raise InputError(f"{subject.folder} is a text model. Leave --image out.")
    ids, origin = _text(decoder, request)
    return _continued(decoder, Prepared(ids, []), origin)


def _decoder(subject: Subject, folder: Path) -> _Decoder:
    path = folder / "config.json"
    config: dict[str, Any] = read_json(path) if path.exists() else {}
    vocabulary = setting(config, "vocab_size")
    longest = longest_prompt = context_of(config)
    if plan := subject.plan:
        vocabulary = min(op.weight.rows for op in plan.ops if op.kind == "embed" and op.weight)
        longest_prompt, longest = plan.limits.max_input_len, plan.limits.max_kv_cache_capacity
    elif "max_length" in subject.options:
        longest = longest_prompt = subject.options["max_length"]
    if vocabulary is None:
        raise InputError(f"verify needs a decoder's vocab_size in {path}. Add the model's config.")
    unlimited = 1 << 31
    limits = (longest_prompt or unlimited, longest or unlimited)
    return _Decoder(folder, Tokenizer.load(folder), vocabulary, *limits)


def _text(decoder: _Decoder, request: Request) -> tuple[list[int], str]:
    if request.inputs is not None:
        if request.prompt is not None:
            raise InputError("--prompt and --inputs both give the tokens. Leave one out.")
        arrays = read_inputs(request.inputs)
        ids = arrays.get("input_ids")
        if ids is None or len(arrays) > 1 or ids.dtype.kind not in "iu" or ids.squeeze().ndim > 1:
            raise InputError(
                f"For a decoder, {request.inputs} must hold only input_ids: one row of integers."
            )
        return ids.ravel().tolist(), str(request.inputs)
    if request.prompt is not None:
        return decoder.encode(request.prompt), "the prompt"
    room = max(decoder.longest - CACHED_STEPS, decoder.longest // 2, 1)
    origin = "English text" if decoder.tokenizer else "random ids, as there is no tokenizer"
    return decoder.stock(PARAGRAPH, min(_PREFILL, decoder.longest_prompt, room)), origin


def _continued(decoder: _Decoder, prompt: Prepared, origin: str) -> Sample:
    """The prompt, and then the cached steps. Both models get the same tokens, whatever they say."""
    count, most = len(prompt.ids), min(decoder.longest_prompt, decoder.longest - 1)
    if not 0 < count <= most:
        raise LimitError(
            f"The prompt has {count:,} tokens, and this model can be verified on 1 to {most:,}."
        )
    if wrong := [token for token in prompt.ids if not 0 <= token < decoder.vocabulary]:
        raise InputError(
            f"The prompt holds token id {wrong[0]}, but the model's ids are 0 to "
            f"{decoder.vocabulary - 1}."
        )
    more = decoder.stock(CONTINUATION, min(CACHED_STEPS, decoder.longest - count))
    ids = prompt.ids + more
    return Sample(
        f"a prefill of {count} tokens ({origin}), then {len(more)} cached steps",
        ids=ids,
        prefill=count,
        positions=Prepared(ids, prompt.pictures).positions()[:-1],
        places=[place for picture in prompt.pictures for place in picture.places],
    )


def _chat(_subject: Subject, decoder: _Decoder, request: Request) -> Sample:
    least = Processor(decoder.folder, decoder.tokenizer).tiling.least_features
    processor = Processor(decoder.folder, decoder.tokenizer, max(least, _IMAGE_TOKENS))
    text = QUESTION if request.prompt is None else request.prompt
    prompt = processor.prepare([user_message(text, request.images or [drawing()])])
    passes = [feeds for one in prompt.pictures for feeds in processor.tiling.feeds(one.image)]
    return replace(_continued(decoder, prompt, f"a chat about {request.pictured}"), passes=passes)


def _five_parts(subject: Subject, decoder: _Decoder, request: Request) -> Sample:
    """The image is given at the size that part A resizes to, so both sides see the same pixels."""
    options = subject.options
    if not {"image_size", "image_position"} <= options.keys():
        raise UnsupportedError(
            f"{subject.folder} has no manifest that gives its five parts' image size and position. "
            "verify takes those that `modelkiln export --layout parts` writes."
        )
    if len(request.images) > 1:
        raise InputError("The five parts take one image. Give --image once.")
    (height, width), before = options["image_size"], options["image_position"]
    image = resize(load_image(next(iter(request.images), drawing())), height, width, BICUBIC)
    path = decoder.folder / "preprocessor_config.json"
    fixed = read_json(path) | dict.fromkeys(("min_pixels", "max_pixels"), height * width)
    tiling = Qwen2VL(replace(Configs.read(decoder.folder), image=Settings(fixed, path)), None)
    layout = tiling.layout(height, width)
    start, pad, end = (
        decoder.encode(token)[-1] for token in ("<|vision_start|>", tiling.token, "<|vision_end|>")
    )
    opening = [*decoder.stock(PARAGRAPH, before), start][1:]
    question = decoder.encode(QUESTION if request.prompt is None else request.prompt)
    picture = Picture(image, layout, list(range(before, before + layout.features)))
    prompt = Prepared([*opening, *[pad] * layout.features, end, *question], [picture])
    return replace(
        _continued(decoder, prompt, f"text around {request.pictured}"),
        passes=list(tiling.feeds(image)),
        picture=normalise(image, 1 / 255, (0, 0, 0), (1, 1, 1))[None],
    )
