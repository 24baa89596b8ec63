"""Getting the driver's files to a node that does not share its disk.

An actor on the driver's node reads them on demand. Nothing is held in Ray's object store for
longer than it takes to copy it, and a node that joins late is served like the first.
"""

import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from modelkiln.contract.cache import cache_lock, cache_root, unwritable
from modelkiln.contract.errors import DamagedFileError, ModelkilnError
from modelkiln.contract.manifest import MANIFEST, FileRecord, Manifest, hash_file, hash_json
from modelkiln.engine.speculation.choice import NAMES

CHUNK = 8 << 20
_CHUNKS_IN_FLIGHT = 8
_NAMESPACE = "modelkiln"


@dataclass(frozen=True)
class Parcel:
    """Some files of a folder on the driver's disk."""

    named: Path  # as the user gave it
    folder: Path
    files: dict[str, FileRecord]

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> "Parcel":
        paths = {name: folder / name for name in names}
        files = {name: FileRecord(at.stat().st_size, hash_file(at)) for name, at in paths.items()}
        return cls(folder, folder.resolve(), files)

    @classmethod
    def engine(cls, folder: Path) -> "Parcel":
        manifest = Manifest.read(folder, "engine")
        manifest.check_sizes(folder)
        return cls.of(folder, [MANIFEST, *manifest.files])

    @classmethod
    def draft(cls, speculation: str) -> "Parcel | None":
        return None if speculation in NAMES else cls.engine(Path(speculation))

    @classmethod
    def adapter(cls, folder: Path) -> "Parcel":
        """Without the checkpoints that a trainer leaves beside it."""
        from modelkiln.engine.lora import peft

        peft.read_adapter(folder)
        return cls.of(folder, [peft.CONFIG, peft.TENSORS])


def total_size(*parcels: Parcel | None) -> int:
    return sum(file.size for parcel in parcels if parcel for file in parcel.files.values())


class Files:
    """The actor. It ends with the driver."""

    def chunk(self, path: Path, offset: int) -> bytes | OSError:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(CHUNK)
        except OSError as error:
            return error

    def adapter(self, folder: Path) -> Parcel | ModelkilnError | OSError:
        try:
            return Parcel.adapter(folder)
        except (ModelkilnError, OSError) as error:
            return error

    def image(self, path: Path) -> bytes | ModelkilnError:
        from modelkiln.engine.vision.extras import load_image

        try:
            try:
                return path.read_bytes()
            except OSError:
                load_image(path)  # for its wording of the error
                raise
        except ModelkilnError as error:
            return error


@dataclass(frozen=True)
class Origin:
    """Where parcels come from."""

    actor: str
    node: str
    folder: Path  # the driver's working folder

    @property
    def is_here(self) -> bool:
        return bool(ray.get_runtime_context().get_node_id() == self.node)

    def files(self) -> Any:
        return ray.get_actor(self.actor, _NAMESPACE)


@contextmanager
def offering(name: str) -> Iterator[Origin]:
    """Raises `ActorAlreadyExistsError` while another driver offers files under this name."""
    node = ray.get_runtime_context().get_node_id()
    options = {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}
    options |= {"max_restarts": -1, "max_task_retries": 3}
    actor = ray.remote(Files).options(name=name, namespace=_NAMESPACE, **options).remote()
    yield Origin(name, node, Path.cwd())
    del actor  # held until now, as Ray ends an actor that has no handle


class Receiver:
    """Gives a worker a path on its own node for each of the driver's."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._names: dict[str, str] = {}

    def folder(self, parcel: Parcel) -> Path:
        path = parcel.folder if self._origin.is_here else self._copy(parcel)
        self._names[str(path)] = str(parcel.named)
        return path

    def adapter(self, named: Path) -> Path:
        """As it now is on the driver's disk."""
        found = ray.get(self._origin.files().adapter.remote(self._origin.folder / named))
        if isinstance(found, Exception):
            raise found
        return self.folder(found)

    def image(self, named: Path, spare: Path) -> Path:
        """`spare` is where a copy may go."""
        path = self._origin.folder / named
        self._names[str(path)] = str(named)
        if self._origin.is_here:
            return path
        found = ray.get(self._origin.files().image.remote(path))
        if isinstance(found, ModelkilnError):
            raise found
        spare.write_bytes(found)
        self._names[str(spare)] = str(named)
        return spare

    def reworded(self, message: str) -> str:
        """With the paths that the user knows."""
        for path in sorted(filter(message.__contains__, self._names), key=len, reverse=True):
            message = message.replace(path, self._names[path])
        return message

    def _copy(self, parcel: Parcel) -> Path:
        """Made once on a node for each content, however many workers ask at once."""
        key = hash_json({name: file.hash for name, file in parcel.files.items()})
        copy = cache_root().absolute() / "shipped" / key / parcel.folder.name
        partial = copy.parent / ".partial"
        try:
            with cache_lock(f"shipped-{key}", f"copy {parcel.named}"):
                if all(_matches(copy / name, file) for name, file in parcel.files.items()):
                    return copy
                for stale in (partial, copy):
                    shutil.rmtree(stale, ignore_errors=True)
                for name, file in parcel.files.items():
                    self._fetch(parcel.folder / name, partial / name, file)
                return partial.rename(copy)
        except OSError as error:
            raise unwritable(error) from error

    def _fetch(self, source: Path, target: Path, record: FileRecord) -> None:
        files, offsets = self._origin.files(), deque(range(0, record.size, CHUNK))
        coming: deque[Any] = deque()
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            while offsets or coming:
                while offsets and len(coming) < _CHUNKS_IN_FLIGHT:
                    coming.append(files.chunk.remote(source, offsets.popleft()))
                if isinstance(chunk := ray.get(coming.popleft()), OSError):
                    raise DamagedFileError(
                        f"Ray cannot read {source}: {chunk.strerror}. The user that runs Ray on "
                        "this node must be able to, for as long as the command runs."
                    )
                file.write(chunk)
        if not _matches(target, record):
            raise DamagedFileError(f"{source} has changed since the command began. Run it again.")


def _matches(path: Path, record: FileRecord) -> bool:
    return path.is_file() and hash_file(path) == record.hash
