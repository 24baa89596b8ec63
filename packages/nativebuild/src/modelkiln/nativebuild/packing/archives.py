"""Writing .tar.gz files whose bytes follow from their members' names and content alone."""

import hashlib
import io
import struct
import tarfile
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.contract.progress import Advance

_CHUNK_BYTES = 4 << 20
_CHUNKS_IN_FLIGHT = 32
_LEVEL = 6
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # no name, time or system


@dataclass(frozen=True)
class Member:
    """A link to the name `link`, or else `content`: bytes, or a file with `edits` by offset."""

    content: Path | bytes = b""
    edits: Mapping[int, bytes] = field(default_factory=dict)
    link: str = ""

    @property
    def size(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def chunks(self) -> Iterator[bytes]:
        source = self.content
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            start = 0
            while chunk := bytearray(file.read(_CHUNK_BYTES)):
                for offset, edit in self.edits.items():
                    for at, byte in enumerate(edit, offset - start):
                        if 0 <= at < len(chunk):
                            chunk[at] = byte
                start += len(chunk)
                yield bytes(chunk)


def write_archive(
    path: Path, members: Mapping[str, Member], pool: Executor, advance: Advance
) -> str:
    """Returns its SHA-256. The chunks are deflated in parallel, into one ordinary gzip stream."""
    compressing: deque[Future[bytes]] = deque()
    checksum = length = 0
    with path.open("xb") as file:
        file.write(_GZIP_HEADER)
        for chunk in _tar(members, advance):
            checksum, length = zlib.crc32(chunk, checksum), length + len(chunk)
            compressing.append(pool.submit(_deflate, chunk, zlib.Z_SYNC_FLUSH))
            if len(compressing) > _CHUNKS_IN_FLIGHT:
                file.write(compressing.popleft().result())
        file.writelines(future.result() for future in compressing)
        file.write(_deflate(b"", zlib.Z_FINISH) + struct.pack("<II", checksum, length % 2**32))
    with path.open("rb") as written:
        return hashlib.file_digest(written, "sha256").hexdigest()


def _deflate(chunk: bytes, flush: int) -> bytes:
    stream = zlib.compressobj(_LEVEL, wbits=-zlib.MAX_WBITS)
    return stream.compress(chunk) + stream.flush(flush)


def _tar(members: Mapping[str, Member], advance: Advance) -> Iterator[bytes]:
    """Files come before links, so that a link's target exists when it is unpacked."""
    for name, member in sorted(members.items(), key=lambda item: (bool(item[1].link), item[0])):
        header = tarfile.TarInfo(name)
        header.size, header.linkname = member.size, member.link
        header.type = tarfile.SYMTYPE if member.link else tarfile.REGTYPE
        header.mode = 0o755 if ".so" in Path(name).suffixes else 0o644
        yield header.tobuf(tarfile.PAX_FORMAT)
        for chunk in member.chunks():
            advance(len(chunk))
            yield chunk
        yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
