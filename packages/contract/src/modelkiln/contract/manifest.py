"""`modelkiln.json`: what a folder is, what it was made from, and the files that belong to it."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import xxhash

from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.textfiles import read_json, read_text, write_json

MANIFEST = "modelkiln.json"

Kind = Literal["bundle", "engine", "payloads", "payload"]

# The newest format of each kind. Every older one must stay readable.
FORMAT_VERSIONS: dict[Kind, int] = {"bundle": 1, "engine": 1, "payloads": 1, "payload": 1}

# The options that readers act on, wherever a manifest has them.
_OPTION_TYPES: dict[Kind, dict[str, type]] = {
    "bundle": {"quantized": dict, "trace": dict, "max_length": int},
    "engine": {
        **dict.fromkeys(("backend", "provider", "vision_mode"), str),
        **dict.fromkeys(("decoder", "embedding", "graph", "so_library"), str),
        **dict.fromkeys(("hidden_size", "max_batch_size"), int),
        **dict.fromkeys(("needs", "eagle_draft"), dict),
    },
}
_MAX_NAME_BYTES = 255  # of one part of a path, on Linux's file systems

# XXH3 keeps up with the disk, so weights can be checked at every load. It detects damage, not
# forgery.
_HASH_PREFIX = "xxh3-128:"


def hash_chunks(chunks: Iterable[bytes | memoryview]) -> str:
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return _HASH_PREFIX + state.hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hash_chunks(iter(lambda: file.read(1 << 20), b""))


def hash_json(value: object) -> str:
    """32 hex digits that identify a JSON value, whatever the order of its keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def stamp(path: Path) -> list[int]:
    """Changes when the file does, without reading it. The change time sees a copy's kept mtime."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_path(name: str) -> bool:
    """Whether the system would look for a file of this name, and not raise."""
    try:
        parts = os.fsencode(name).split(b"/")
    except UnicodeEncodeError:
        return False
    return "\0" not in name and max(map(len, parts)) <= _MAX_NAME_BYTES


def stays_inside(name: str) -> bool:
    """Whether a relative POSIX name is that of something in its folder."""
    path = PurePosixPath(name)
    inside = bool(path.parts) and not path.is_absolute() and ".." not in path.parts
    return inside and is_path(name)


def list_files(folder: Path) -> list[str]:
    """Relative POSIX names of the files and links under `folder`, less its manifest."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(folder).as_posix() for path in found} - {MANIFEST})


@dataclass(frozen=True)
class FileRecord:
    size: int
    hash: str


@dataclass(frozen=True)
class Manifest:
    format_version: int
    kind: Kind
    source: dict[str, Any]
    options: dict[str, Any]
    files: dict[str, FileRecord]

    @classmethod
    def write(
        cls, folder: Path, kind: Kind, *, source: Mapping[str, Any], options: Mapping[str, Any]
    ) -> "Manifest":
        """Record every file now in `folder`."""
        files = {
            name: FileRecord((folder / name).stat().st_size, hash_file(folder / name))
            for name in list_files(folder)
        }
        manifest = cls(FORMAT_VERSIONS[kind], kind, dict(source), dict(options), files)
        write_json(folder / MANIFEST, asdict(manifest))
        return manifest

    @classmethod
    def read(cls, folder: Path, kind: Kind | None = None) -> "Manifest":
        """Parse the folder's manifest, which must be of `kind` if that is given."""
        path = folder / MANIFEST
        if not path.is_file():
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise InputError(f"{folder} is not a modelkiln {kind or 'folder'}: {cause}.")
        fields = read_json(path)
        found, version = (
            _field(path, fields, "kind", str),
            _field(path, fields, "format_version", int),
        )
        if found not in FORMAT_VERSIONS or version > FORMAT_VERSIONS[found]:
            raise UnsupportedError(
                f"{path} has {found} format {version}, which this modelkiln does not know. "
                "Upgrade modelkiln."
            )
        if version < 1:
            raise DamagedFileError(f"{path} has format version {version}, but they start at 1.")
        if kind is not None and found != kind:
            raise InputError(f"{folder} is a modelkiln {found}, where the {kind} was expected.")
        files = {}
        for name, entry in _field(path, fields, "files", dict).items():
            if not is_path(name):
                raise DamagedFileError(f"{path} lists {name!r:.80}, which no file can be called.")
            if not stays_inside(name):
                raise DamagedFileError(f"{path} lists {name!r:.80}, which is outside its folder.")
            files[name] = FileRecord(
                _field(path, entry, "size", int), _field(path, entry, "hash", str)
            )
        source, options = (
            _field(path, fields, "source", dict),
            _field(path, fields, "options", dict),
        )
        for name, expected in _OPTION_TYPES.get(found, {}).items():
            if name in options:
                _field(path, options, name, expected)
        return cls(version, found, source, options, files)

    @property
    def digest(self) -> str:
        """Identifies the folder's content, wherever it has been moved."""
        return hash_json({name: record.hash for name, record in self.files.items()})

    def check_sizes(self, folder: Path, names: Iterable[str] | None = None) -> None:
        """Raise if a listed file is missing or has another size. Reads no content."""
        for name in self.files if names is None else names:
            path = folder / name
            if name not in self.files:
                raise DamagedFileError(f"{folder / MANIFEST} does not list {name}. {self._remedy}")
            if not path.is_file():
                raise DamagedFileError(f"{path} is missing. {self._remedy}")
            size, expected = path.stat().st_size, self.files[name].size
            if size != expected and not self._is_saved_again(folder, name):
                raise DamagedFileError(
                    f"{path} has {size:,} bytes, but was written with {expected:,}. {self._remedy}"
                )

    def check_content(self, folder: Path, name: str, digest: str | None = None) -> None:
        """Raise if a file has changed. Pass `digest` when its bytes are already in memory."""
        self.check_sizes(folder, [name])
        found = digest or hash_file(folder / name)
        if found != self.files[name].hash and not self._is_saved_again(folder, name):
            raise DamagedFileError(
                f"{folder / name} has changed since it was written. {self._remedy}"
            )

    def _is_saved_again(self, folder: Path, name: str) -> bool:
        """Whether an editor or git has changed only a text file's encoding or line ends."""
        if not name.endswith((".json", ".jinja")):
            return False
        try:
            text = read_text(folder / name)
        except (DamagedFileError, InputError) as error:
            raise DamagedFileError(
                f"{error} It has changed since it was written. {self._remedy}"
            ) from error
        return hash_chunks([text.encode()]) == self.files[name].hash

    @property
    def _remedy(self) -> str:
        return f"Make or copy the {self.kind} again."


def _field(path: Path, fields: object, name: str, expected: type) -> Any:
    value = fields.get(name) if isinstance(fields, dict) else None
    if type(value) is not expected:
        raise DamagedFileError(
            f"{path} is damaged: {name!r} should be of type {expected.__name__}."
        )
    if type(value) is int and abs(value) >> 63:
        raise DamagedFileError(f"{path} is damaged: {name!r} is out of range.")
    return value
