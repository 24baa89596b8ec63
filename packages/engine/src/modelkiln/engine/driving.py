"""An engine for a server: any thread reads requests, and one runs the steps for all of them."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from modelkiln.contract.errors import InputError
from modelkiln.engine.admission import Admitted
from modelkiln.engine.engine import Engine
from modelkiln.engine.logprobs import spell
from modelkiln.engine.options import Keywords, Options
from modelkiln.engine.prompts import Prompt
from modelkiln.engine.scheduler import Load
from modelkiln.engine.sequence import Sequence
from modelkiln.engine.streaming import Stream
from modelkiln.engine.text.content import Messages, check_messages, images_in
from modelkiln.engine.text.tokenizer import TEXT_ONLY

__all__ = ["Driver", "Load"]

MAX_IMAGE_PIXELS = 1 << 25  # a phone's photograph has a third of it


class Driver:
    """After each `step`, read every stream while it is `ready`. That never waits."""

    def __init__(self, engine: Engine, max_image_pixels: int = MAX_IMAGE_PIXELS) -> None:
        """`max_image_pixels` is for all the images of one prompt together."""
        self.limits = engine._plan.limits
        self._engine, self._scheduler = engine, engine._scheduler
        self._max_image_pixels = max_image_pixels
        self._nobody = Sequence([])

    def read(self, prompt: Prompt, **options: Unpack[Keywords]) -> Admitted:
        """All that is slow, and every refusal. Images must be bytes, so no path is ever opened."""
        checked = Options.of(options)
        if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping):
            items: list[Any] = list(prompt)
            chat = any(isinstance(item, Mapping) for item in items)
            prompt = self._from_client(items) if chat else items
        return self._engine._admit(prompt, checked)

    def text(self, request: Admitted) -> str:
        """The prompt's tokens as text, with special ones spelt out."""
        if (tokenizer := self._engine._tokenizer) is None:
            raise InputError("This engine has no tokenizer.json, so it cannot echo a prompt.")
        return spell(request.ids, tokenizer)

    def start(self, request: Admitted, choice: int = 0) -> Stream:
        """Each `choice` of a seeded request has the next seed."""
        return self._engine._admission.start(self._scheduler, request, choice)

    def step(self) -> bool:
        """Advance every sequence that has a place. False if there was nothing to do."""
        if self._scheduler.idle:
            return False
        self._scheduler.advance(self._nobody)
        return True

    def load(self) -> Load:
        return self._scheduler.load()

    def _from_client(self, messages: Messages) -> Messages:
        check_messages(messages)
        if (tokenizer := self._engine._tokenizer) is not None:
            messages = tokenizer.from_client(messages)
        return self._with_images_decoded(messages)

    def _with_images_decoded(self, messages: Messages) -> Messages:
        if not (sources := images_in(messages)):
            return messages
        if not self._engine.takes_images:
            raise InputError(TEXT_ONLY)
        from modelkiln.engine.vision.uploads import decode_uploads

        images = iter(decode_uploads(sources, self._max_image_pixels))

        def decoded(message: Mapping[str, Any]) -> Mapping[str, Any]:
            if not images_in([message]):
                return message
            parts = [
                {**part, "image": next(images)} if part["type"] == "image" else part
                for part in message["content"]
            ]
            return {**message, "content": parts}

        return [decoded(message) for message in messages]
