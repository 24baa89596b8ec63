"""Reading text files the way editors save them: with a BOM, CRLF or UTF-16."""

import codecs
import json
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import DamagedFileError, InputError, LimitError

MAX_TEXT_BYTES = 64 << 20
LFS_POINTER = b"version https://git-lfs"

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text, with line ends as LF."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise LimitError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB, the limit for a text file.")
    refuse_lfs_pointer(path, data)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise DamagedFileError(
            f"{path} is not valid text at byte {error.start}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise DamagedFileError(
            f"{path} holds NUL bytes, as UTF-16 without a byte order mark does. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object that the file holds."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, line: int | None = None) -> dict[str, Any]:
    """The JSON object in `text`, which is all of the file at `path`, or that line of it."""
    place = f"{path}, line {line}" if line else path
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        at = f"{'' if line else f'line {error.lineno}, '}column {error.colno}"
        raise DamagedFileError(f"{place} is not valid JSON: {error.msg} at {at}.") from error
    except (RecursionError, ValueError) as error:
        raise DamagedFileError(f"{place} is nested too deeply or has too long a number.") from error
    if not isinstance(value, dict):
        raise DamagedFileError(f"{place} should hold a JSON object, not {type(value).__name__}.")
    return value


def write_json(path: Path, value: object) -> None:
    """Write indented JSON, as a new file: the old one may be a hard link to an earlier output."""
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    """Raise if `head`, the start of the file, shows that Git LFS never fetched it."""
    if head.startswith(LFS_POINTER):
        raise DamagedFileError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its clone."
        )
