"""Keeping a client's text as text, even where it spells one of the model's special tokens.

Before the chat template runs, a mark breaks each such spelling. What is whole afterwards is the
template's own or the program's, and only that becomes a special token.
"""

import os
import re
from collections.abc import Callable, Mapping, Set
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

# In digits, which no filter of a template changes.
MARK, _ALIAS = (str(int.from_bytes(os.urandom(16))) for _ in range(2))

AUTHORS = ("system", "assistant")  # whose text is the program's own, unless a client sent it
_CUT = re.compile(r"""(?:replace|split)\(\s*(['"])((?:\\.|[^\\])*?)\1""", re.DOTALL)
_LONG = 1 << 14  # characters


def encode_text(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Only a batch lets other threads run meanwhile, but it starts threads of its own."""
    if len(text) < _LONG:
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        if backend.encode_special_tokens:
            self._added = {at: token for at, token in self._added.items() if not token.special}
        special = {token.content for token in self._added.values() if token.special}
        # Many a tokenizer does not call the tokens that delimit a turn or a tool's result special.
        plain = (token.content for token in self._added.values())
        markup = {text for text in plain if text.startswith(("<", "[")) and text in template}
        cuts = {_unquoted(found[2]) for found in _CUT.finditer(template)} - {""}
        self._special = _Spellings(special, cuts, markup)
        self._all = _Spellings(special | markup, cuts)

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        found = {key: self.value(value) for key, value in message.items() if key != "content"}
        if (role := message["role"]).isalpha():
            found["role"] = role
        return found | _content(message, str if role in AUTHORS else self._all.escape)

    def from_client(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """For before `message`. Its authors may write only markup, such as <think>."""
        if message["role"] not in AUTHORS:
            return message
        return {**message, **_content(message, self._special.escape)}

    def value(self, value: Any) -> Any:
        """Every string in it, keys too."""
        if isinstance(value, Mapping):
            return {self.value(key): self.value(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(inner) for inner in value]
        return self._all.escape(value) if isinstance(value, str) else value

    def encode(self, rendered: str) -> list[int]:
        """The ids of a template's output that has marks in it."""
        twin, ids = self._twin
        aliased = self._all.pattern.sub(lambda found: _alias(found[0]), rendered)
        encoded: list[int] = []
        for token in encode_text(twin, aliased.replace(MARK, ""), False):
            if token in ids:
                encoded.append(ids[token])
            elif token in self._in_vocabulary:  # Unigram finds such a piece in plain text too
                letters = map(self._backend.model.tokenize, self._added[token].content)
                encoded += (piece.id for pieces in letters for piece in pieces)
            else:
                encoded.append(token)
        return encoded

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """It shares the model, and knows those tokens only by an alias. With their real ids."""
        twin, ids = tokenizers.Tokenizer(self._backend.model), {}
        twin.normalizer, twin.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        for real, token in self._added.items():
            if token.content in self._all.texts:
                rules = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
                token = tokenizers.AddedToken(_alias(token.content), **rules)
            ids[real] = token
        twin.add_tokens(list(ids.values()))
        aliases = {token.content: at for at, token in twin.get_added_tokens_decoder().items()}
        return twin, {aliases[token.content]: real for real, token in ids.items()}

    @cached_property
    def _in_vocabulary(self) -> frozenset[int]:
        unknown = getattr(self._backend.model, "unk_token", None) or "<unk>"
        kept = self._all.texts - {unknown}
        return frozenset(at for at, token in self._added.items() if token.content in kept)


class _Spellings:
    def __init__(self, texts: Set[str], cuts: Set[str], kept: Set[str] = frozenset()) -> None:
        """`cuts` are what the template takes out of texts. Those and `kept` it must still find."""
        self._cuts, self._kept = cuts, cuts | kept
        self._cut_starts = tuple({cut[:end] for cut in cuts for end in range(1, len(cut))})
        self.texts = frozenset(text for text in texts if len(text) > 1)
        self._firsts = {text[0] for text in self.texts}

    def escape(self, text: str) -> str:
        if not any(first in text for first in self._firsts):
            return text
        # The next text may complete a cut.
        cut = any(each in text for each in self._cuts) or text.rstrip().endswith(self._cut_starts)
        text = (self._any_start if cut else self._start).sub(rf"\g<0>{MARK}", text)
        # A template may trim the text, and join it to the next.
        body = text.rstrip()
        if any(body[-length:] in self._starts for length in range(1, self._longest)):
            return body + MARK + text[len(body) :]
        return text

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(_tree(sorted(self.texts)) if self.texts else "(?!)")

    @cached_property
    def _start(self) -> re.Pattern[str]:
        return re.compile(f"(?={self.pattern.pattern}).", re.DOTALL)

    @cached_property
    def _any_start(self) -> re.Pattern[str]:
        """What is on both sides of a cut may join into a spelling."""
        firsts = re.escape("".join(self._firsts))
        return re.compile(f"{self._start.pattern}|(?!{_tree(sorted(self._kept))})[{firsts}]")

    @cached_property
    def _starts(self) -> set[str]:
        return {text[:end] for text in self.texts for end in range(1, len(text))}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.texts))


def _content(message: Mapping[str, Any], escape: Callable[[str], str]) -> dict[str, Any]:
    if isinstance(content := message.get("content"), str):
        content = escape(content)
    elif content is not None:
        content = [
            {**part, "text": escape(part["text"])} if part["type"] == "text" else part
            for part in content
        ]
    return {"content": content} if "content" in message else {}


def _unquoted(literal: str) -> str:
    """As Jinja reads a string."""
    return literal.encode("ascii", "backslashreplace").decode("unicode-escape", "ignore")


def _alias(spelling: str) -> str:
    return f"{_ALIAS}{spelling.encode().hex()};"


def _tree(texts: list[str]) -> str:
    """A pattern for the longest of these sorted texts, which reads each character once."""
    if len(texts) == 1:
        return re.escape(texts[0])
    groups = groupby(filter(None, texts), key=lambda text: text[0])
    branches = [re.escape(first) + _tree([text[1:] for text in rest]) for first, rest in groups]
    return f"(?:{'|'.join(branches)}){'?' * (not texts[0])}"
