"""A model's tokens as llguidance sees them: with the very bytes that a stream gives for each."""

from collections.abc import Set
from functools import cached_property

import numpy as np

from modelkiln.engine.extras import require
from modelkiln.engine.text.call_formats import MARKUP
from modelkiln.engine.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's prefix, which no UTF-8 text holds
_AHEAD = "\x02"  # keeps a tokenizer from putting a space before a text


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, width: int, ends: Set[int]) -> None:
        pieces = tokenizer.pieces
        markup = (tokenizer.token_id(text) for text in MARKUP)
        # The special tokens that count as their spelling.
        self.shown = frozenset(token for token in markup if token is not None) - ends
        previous = next(filter(pieces.visible, tokenizer.encode_rendered("a")), None)
        self.texts = [
            (pieces.spelt if token in self.shown else pieces.after)(previous, token) or b""
            for token in range(width)
        ]
        for token in ends:
            self.texts[token] = b""
        self.digits = np.array([len(t) - len(t.lstrip(b"0123456789")) for t in self.texts])
        self.most_digits = int(self.digits.max())  # that a token starts with
        self.encode = _Encoder(tokenizer, self.texts, min(ends))
        llguidance = require("llguidance")
        wrapper = llguidance.TokenizerWrapper(self.encode)
        self.guidance = llguidance.LLTokenizer(wrapper, eos_token=sorted(ends))


class _Encoder:
    """What llguidance's TokenizerWrapper takes. It is called for bytes that a grammar forces."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, texts: list[bytes], end: int) -> None:
        self._tokenizer, self._texts, self.eos_token_id = tokenizer, texts, end
        self.special_token_ids = [at for at, text in enumerate(texts) if not _is_usable(text)]
        self.tokens = [
            text if _is_usable(text) else b"%b<[%d]>" % (_SPECIAL, at)
            for at, text in enumerate(texts)
        ]

    def __call__(self, text: bytes) -> list[int]:
        """As the model saw such text in training, or else with the longest tokens that fit."""
        ids = self._tokenizer.encode_rendered(_AHEAD + text.decode(errors="replace"))
        spelt, start = b"", len(ids)
        while start and len(spelt) < len(text):
            start -= 1
            usable = ids[start] < len(self._texts) and self._texts[ids[start]]
            spelt = (usable or _SPECIAL) + spelt
        return ids[start:] if spelt == text else self._greedily(text)

    def _greedily(self, text: bytes) -> list[int]:
        ids, known = [], self._by_text
        while text:
            lengths = range(min(len(text), 32), 0, -1)
            if (length := next((n for n in lengths if text[:n] in known), None)) is None:
                break  # the vocabulary lacks this byte
            ids.append(known[text[:length]])
            text = text[length:]
        return ids

    @cached_property
    def _by_text(self) -> dict[bytes, int]:
        return {text: at for at, text in enumerate(self._texts) if _is_usable(text)}


def _is_usable(text: bytes) -> bool:
    return bool(text) and _SPECIAL not in text
