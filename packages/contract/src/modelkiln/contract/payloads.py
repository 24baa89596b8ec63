"""Reading a folder of payloads, and unpacking one into the cache.

The folder's manifest has, under `options.payloads`, an entry for each variant: the fields of its
variant.json, the `folder` that holds that file once unpacked, and the SHA-256 of its archives.
"""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from modelkiln.contract import progress
from modelkiln.contract.cache import cache_lock, cache_root
from modelkiln.contract.errors import DamagedFileError, ModelkilnError
from modelkiln.contract.manifest import MANIFEST, Manifest, hash_json, stays_inside
from modelkiln.contract.variants import PROBE, Variant, parse_variant

_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
_LONGEST_NAME = 220  # of an archive: its folder and its lock in the cache add up to 26
_REMEDY = "Pack or copy the payloads again."


@dataclass(frozen=True)
class Payload:
    variant: Variant  # its files exist once `unpack` has run
    machine: str
    archives: dict[Path, str]  # each with its SHA-256; the first holds the variant's own library
    root: Path  # in the cache

    def unpack(self) -> None:
        """Does nothing if the cache has it whole, as another process may just have seen to."""
        if self._is_whole():
            return
        with cache_lock(f"unpacked-{self.root.name}", f"unpack {self.variant.name}"):
            if not self._is_whole():
                self._extract()

    def _is_whole(self) -> bool:
        with suppress(ModelkilnError, OSError):
            manifest = Manifest.read(self.root, "payload")
            for name in manifest.files:
                manifest.check_content(self.root, name)
            return True
        return False

    def _extract(self) -> None:
        from modelkiln.contract.output import staged_folder

        shutil.rmtree(self.root, ignore_errors=True)
        with (
            progress.stage(f"Unpacking {self.variant.name}"),
            staged_folder(self.root, "payload") as staged,
        ):
            for archive, digest in self.archives.items():
                with _verified(archive, digest) as file:
                    _extract(archive, file, staged)
            source = {archive.name: digest for archive, digest in self.archives.items()}
            Manifest.write(staged, "payload", source=source, options={})


def installed_folder(project: str) -> Path:
    """Where `modelkiln native pack --install` puts a project's payloads."""
    return cache_root() / "payloads" / project


def read_payloads(folder: Path) -> list[Payload]:
    """Best first. Reads no archive."""
    manifest = Manifest.read(folder, "payloads")
    if PROBE in manifest.files:
        manifest.check_content(folder, PROBE)
    entries = manifest.options.get("payloads")
    if not isinstance(entries, list):
        raise DamagedFileError(f"{folder / MANIFEST} lists no payloads. {_REMEDY}")
    payloads = [_payload(folder.absolute(), entry) for entry in entries]
    return sorted(payloads, key=lambda payload: -payload.variant.priority)


def _payload(folder: Path, entry: Any) -> Payload:
    match entry:
        case {
            "variant": {"machine": str(machine)} as fields,
            "folder": str(inner),
            "archives": [{"name": str(own)}, *_] as listed,
        } if stays_inside(inner) and all(map(_is_archive, listed)):
            # The vendor's libraries may be left out, where the system has its own.
            kept = [one for one in listed if one["name"] == own or (folder / one["name"]).exists()]
            root = cache_root() / "unpacked" / f"{own.split('.')[0]}-{hash_json(kept)[:16]}"
            variant = parse_variant(fields, root.absolute() / inner, folder / MANIFEST)
            archives = {folder / one["name"]: one["sha256"] for one in kept}
            return Payload(variant, machine, archives, root.absolute())
    raise DamagedFileError(f"{folder / MANIFEST} has a damaged entry for a payload. {_REMEDY}")


def _is_archive(entry: Any) -> bool:
    match entry:
        case {"name": str(name), "sha256": str()}:
            return len(name) <= _LONGEST_NAME and bool(_NAME.fullmatch(name))
    return False


def _verified(archive: Path, digest: str) -> IO[bytes]:
    """The open file, so that what is unpacked is what was checked."""
    import hashlib

    if not archive.is_file():
        raise DamagedFileError(f"{archive} is missing. {_REMEDY}")
    file = archive.open("rb")
    if hashlib.file_digest(file, "sha256").hexdigest() != digest:
        file.close()
        raise DamagedFileError(f"{archive} does not match its checksum. {_REMEDY}")
    file.seek(0)
    return file


def _extract(archive: Path, file: IO[bytes], folder: Path) -> None:
    """Takes files, and links to a file beside them, so no path can lead out of `folder`."""
    import tarfile
    import zlib

    unreadable = (tarfile.TarError, zlib.error, EOFError, ValueError, OverflowError)
    try:
        with tarfile.open(fileobj=file, mode="r|gz") as members:
            for member in members:
                target = folder / member.name
                taken = os.path.lexists(target) or target.is_relative_to(folder / MANIFEST)
                if taken or not stays_inside(member.name):
                    problem = "would land outside its folder, or on another member"
                elif member.isreg() and not member.issparse():  # whose holes could fill the disk
                    content = members.extractfile(member)
                    assert content is not None
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("xb") as out:
                        shutil.copyfileobj(content, out, 1 << 20)
                    target.chmod(0o755 if member.mode & 0o100 else 0o644)
                    continue
                elif (
                    member.issym()
                    and _NAME.fullmatch(member.linkname)
                    and target.with_name(member.linkname).is_file()
                ):
                    target.symlink_to(member.linkname)
                    continue
                else:
                    problem = "is neither a file nor a link to a file beside it"
                raise DamagedFileError(f"{archive} holds {member.name!r}, which {problem}.")
    except (*unreadable, FileExistsError, NotADirectoryError) as error:
        raise DamagedFileError(f"{archive} cannot be unpacked: {error}. {_REMEDY}") from error
