"""The bytes that one token adds to a text. They need not be whole characters."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tokenizers

from modelkiln.contract.errors import DamagedFileError, panics_as_errors

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell each byte as one character: the printable ones of Latin-1 as
# themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Pieces:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        decoder = backend.decoder
        kinds = [*_kinds(json.loads(decoder.__getstate__()))] if decoder is not None else []
        self.byte_fallback = "ByteFallback" in kinds
        self._byte_level = "ByteLevel" in kinds
        self._context_free = kinds == ["ByteLevel"]

    def visible(self, token_id: int) -> bool:
        """False for a special token, and for an embedding row that has no token."""
        return self._spelling(token_id) is not None

    def after(self, previous: int | None, token_id: int) -> bytes | None:
        """What the token adds after the visible token `previous`. None if it is not visible."""
        spelling = self._spelling(token_id)
        if spelling is None:
            return None
        if self._byte_level:
            try:
                raw = bytes([_BYTE_OF[character] for character in spelling])
            except KeyError:  # an added token, spelled as plain text
                raw = spelling.encode()
            if self._context_free or not _is_text(raw):
                return raw
        elif self.byte_fallback and (match := _BYTE_TOKEN.fullmatch(spelling)):
            raw = bytes.fromhex(match[1])
            if previous is not None or not raw.isascii():
                return raw
        # Whether a token starts with a space can depend on what precedes it.
        if previous is None:
            return self._decode(token_id).encode()
        return self._decode(previous, token_id)[len(self._decode(previous)) :].encode()

    def spelt(self, previous: int | None, token_id: int) -> bytes:
        """As `after`, but a special token adds its spelling."""
        if token_id in self._special:
            return str(self._backend.id_to_token(token_id)).encode()
        return self.after(previous, token_id) or b""

    def _decode(self, *token_ids: int) -> str:
        try:
            with panics_as_errors():
                return str(self._backend.decode(list(token_ids)))
        except Exception as error:  # the library raises plain Exception
            raise DamagedFileError(
                f"The model's tokenizer.json cannot decode token {token_ids[-1]} ({error}). "
                "Download it again."
            ) from error

    def _spelling(self, token_id: int) -> str | None:
        if token_id in self._special or not 0 <= token_id < 1 << 32:
            return None
        spelling: str | None = self._backend.id_to_token(token_id)
        return spelling

    @cached_property
    def _special(self) -> frozenset[int]:
        added = self._backend.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.special)


def _kinds(decoder: dict[str, Any]) -> Iterator[str]:
    if decoder["type"] == "Sequence":
        for inner in decoder["decoders"]:
            yield from _kinds(inner)
    else:
        yield decoder["type"]


def _is_text(raw: bytes) -> bool:
    return raw.decode(errors="ignore").encode() == raw
