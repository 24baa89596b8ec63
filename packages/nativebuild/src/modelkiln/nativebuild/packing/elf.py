"""What a shared library needs, and the bytes to change for it to look beside itself."""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path

from elftools.common.utils import parse_cstring_from_stream
from elftools.elf.elffile import ELFFile

from modelkiln.contract import DamagedFileError

_ORIGIN = b"$ORIGIN\0"
_ENTRY_BYTES = 16
_TAG = struct.Struct("<q")
_DT_RPATH, _DT_DEBUG = 15, 21
_NAME_TAGS = ("DT_NEEDED", "DT_SONAME")


@dataclass(frozen=True)
class Library:
    machine: str
    needed: tuple[str, ...]
    run_path: tuple[Path, ...]
    edits: dict[int, bytes]  # by offset in the file; they make its run path $ORIGIN


def read_library(path: Path) -> Library:
    with path.open("rb") as file:
        try:
            # A mapping, unlike a file, allocates no more than it holds, whatever size is asked for.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _read(ELFFile(data), path.resolve().parent)
        except Exception as error:  # pyelftools may raise anything on a damaged file
            raise DamagedFileError(f"{path} is not a shared library. Build it again.") from error


def _read(elf: ELFFile, origin: Path) -> Library:
    """The run path becomes a DT_RPATH, which also serves dependencies that have none of their own.

    The new text overwrites the old, so no section moves.
    """
    dynamic = next(elf.iter_segments("PT_DYNAMIC"))
    tags = list(dynamic.iter_tags())
    strings = dynamic.get_table_offset("DT_STRTAB")[1]
    folders: list[str] = []
    edits: dict[int, bytes] = {}
    for index, tag in enumerate(tags):
        text = getattr(tag, "runpath", getattr(tag, "rpath", None))
        if text is None:
            continue
        folders += filter(None, text.split(":"))
        start, entry = tag["d_val"], dynamic["p_offset"] + index * _ENTRY_BYTES
        # Not the length of `text`, in which a byte that is not UTF-8 has become three.
        end = start + len(parse_cstring_from_stream(elf.stream, strings + start)) + 1
        # A linker stores a name that ends the run path, such as "lib", as the tail of that string.
        names = [other["d_val"] for other in tags if other["d_tag"] in _NAME_TAGS]
        room = min(at for at in (*names, *_symbol_names(elf), end) if start <= at <= end) - start
        if room < len(_ORIGIN):
            edits[entry] = _TAG.pack(_DT_DEBUG)  # ignored in a library, so it inherits its loader's
        else:
            edits |= {entry: _TAG.pack(_DT_RPATH), strings + start: _ORIGIN.ljust(room, b"\0")}
    expanded = (
        one.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", str(origin)) for one in folders
    )
    needed = tuple(tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED")
    return Library(elf["e_machine"], needed, tuple(map(Path, expanded)), edits)


def _symbol_names(elf: ELFFile) -> list[int]:
    """Offsets in the dynamic strings. Parsing each symbol in full would take seconds."""
    table = elf.get_section_by_name(".dynsym")
    return [name for (name,) in struct.iter_unpack("<I20x", table.data())] if table else []
