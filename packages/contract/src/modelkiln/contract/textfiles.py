"""Reading text files the way editors save them: with a BOM, CRLF or UTF-16."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from modelkiln.contract import progress
from modelkiln.contract.errors import DamagedFileError, InputError, LimitError

MAX_TEXT_BYTES = 64 << 20
MAX_DEPTH = 128  # well within Python's stack, for whatever copies, prints or writes the value
LFS_POINTER = b"version https://git-lfs"

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BOM = "\ufeff"
_CONTAINERS = frozenset((dict, list))


def marked_encoding(head: bytes) -> str | None:
    """What the byte order mark at the start of `head` says, if there is one."""
    return next((name for mark, name in _MARKS if head.startswith(mark)), None)


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text, with line ends as LF."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > most_bytes:
        raise LimitError(
            f"{path} is over {most_bytes >> 20} MiB, the limit for such a file. "
            "Shorten it, or split it."
        )
    refuse_lfs_pointer(path, data)
    try:
        text = data.decode(marked_encoding(data) or "utf-8")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise DamagedFileError(
            f"{path} is not valid text at byte {error.start}, in line {line}. Save it as UTF-8."
        ) from error
    _refuse_nul(text, path)
    return plain_text(text)


def read_lines(stream: TextIO, name: str) -> Iterator[str]:
    """The lines of a pipe or a redirected file, each as soon as it is there.

    Without a mark the stream keeps its encoding, and a bad byte arrives as a surrogate.
    """
    if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.BufferedReader):
        usual = "utf-8" if stream.encoding == "ascii" else stream.encoding
        encoding = marked_encoding(stream.buffer.peek()) or usual
        stream.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    try:
        while line := stream.readline(MAX_TEXT_BYTES + 1):
            _refuse_nul(line, name)
            if len(line) > MAX_TEXT_BYTES:
                raise LimitError(f"{name} has a line over {MAX_TEXT_BYTES >> 20} MiB, the limit.")
            yield plain_text(line)
    except UnicodeDecodeError as error:
        raise DamagedFileError(f"{name} is not valid text. Save it as UTF-8.") from error


def plain_text(text: str) -> str:
    """With no byte order mark, and with line ends as LF."""
    text = text.lstrip(_BOM)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def pieces_of(text: str) -> list[str]:
    """At least one, for a tokenizer, which takes some 200 bytes for each character.

    Each ends before a space between two words if it can, where most tokenizers would cut anyway.
    """
    return re.findall(r"(?s).{1,1000000}(?:\Z|(?<=\S)(?= \S))|.{1,1000000}", text) or [""]


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a model's file. Of a key given twice, transformers too takes the last."""

    def warn(key: str) -> None:
        progress.warn(f"{path} gives {key!r} two different values. The last is used.")

    return _parse(read_text(path), path, None, warn)


def parse_json(text: str, path: Path, line: int | None = None) -> dict[str, Any]:
    """The JSON object in `text`, which is all of the file at `path`, or that line of it."""
    place = f"{path}, line {line}" if line else path

    def refuse(key: str) -> None:
        raise DamagedFileError(f"{place} gives {key!r} two different values. Remove one.")

    return _parse(text, place, line, refuse)


def _parse(
    text: str, place: Path | str, line: int | None, on_conflict: Callable[[str], None]
) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=partial(_object, on_conflict))
    except json.JSONDecodeError as error:
        at = f"{'' if line else f'line {error.lineno}, '}column {error.colno}"
        raise DamagedFileError(
            f"{place} is not valid JSON: {error.msg.removesuffix(' at')} at {at}."
            f"{_json_advice(error, whole=not line)}"
        ) from error
    except RecursionError as error:
        raise too_deep(place) from error
    except ValueError as error:
        raise DamagedFileError(f"{place} has too long a number.") from error
    if not isinstance(value, dict):
        raise DamagedFileError(f"{place} should hold a JSON object, not {type(value).__name__}.")
    check_depth(value, place)
    return value


def _object(on_conflict: Callable[[str], None], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value is not found[key] and value != found[key]:
                on_conflict(key)
    return found


def parse_json_lines(text: str, path: Path) -> dict[int, dict[str, Any]]:
    """The object on each line that is not blank, by the line's number."""
    # Not splitlines: a JSON string may hold U+2028 as it is. Joined files keep their marks.
    lines = enumerate((line.lstrip(_BOM) for line in text.split("\n")), 1)
    return {number: parse_json(line, path, number) for number, line in lines if line.strip()}


def check_depth(value: dict[str, Any], place: Path | str) -> None:
    """`value` is what a parser of JSON or TOML returned."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            member
            for one in level
            for member in (one.values() if type(one) is dict else one)
            if type(member) in _CONTAINERS
        ]
        if not level:
            return
    raise too_deep(place)


def too_deep(place: Path | str) -> DamagedFileError:
    return DamagedFileError(f"{place} is nested too deeply: the limit is {MAX_DEPTH} levels.")


def typing_advice(rest: str) -> str:
    """A sentence on the text at which a parser stopped, if the fault there is hard to see."""
    if rest.startswith("``"):
        return " Remove the Markdown fence."
    if rest and not rest[0].isascii():
        return f" It has U+{ord(rest[0]):04X} there. Type plain quotes, spaces and dashes."
    return ""


def _json_advice(error: json.JSONDecodeError, whole: bool) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
    if not error.doc.strip():
        return " It is empty."
    if rest.startswith(("//", "/*", "#")):
        return " JSON has no comments."
    if before.endswith(",") and rest.startswith(("]", "}")):
        return " Remove the trailing comma before it."
    if error.msg == "Extra data" and rest.startswith("{") and whole:
        return " It has several objects, as only a .jsonl file may."
    return typing_advice(rest) or ("" if whole else " Put one whole object on each line.")


def _refuse_nul(text: str, place: Path | str) -> None:
    if "\0" in text:
        raise DamagedFileError(
            f"{place} holds NUL bytes, as UTF-16 without a byte order mark does. Save it as UTF-8."
        )


def write_json(path: Path, value: object) -> None:
    """Write indented JSON, as a new file: the old one may be a hard link to an earlier output."""
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def utf8_path(path: Path | str) -> str:
    """For onnxruntime and transformers, which cannot open a name in an older encoding."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(
            f"The path {str(path)!r} is not UTF-8, as when an old archive is unpacked. "
            "Rename the file or folder."
        ) from None
    return str(path)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    """Raise if `head`, the start of the file, shows that Git LFS never fetched it."""
    if head.startswith(LFS_POINTER):
        raise DamagedFileError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its clone."
        )
