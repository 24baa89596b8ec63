"""A draft's folder, which belongs to one training run and to one sitting at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from modelkiln.contract import OutputError
from modelkiln.contract.locks import locked
from modelkiln.contract.manifest import hash_json
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import read_json, write_json

WEIGHTS, WORK = "model.safetensors", "training"
# The lock is a file of its own, as the record is replaced and staging a file locks its folder.
_RECORD, _LOCK = "settings.json", ".modelkiln-lock"


def check_destination(folder: Path) -> None:
    work = folder / WORK
    if not folder.exists() or any((work / name).is_file() for name in (_RECORD, _LOCK)):
        return
    # A kill may have come just after `work` was made.
    if not folder.is_dir() or any(path != work or not path.is_dir() for path in folder.rglob("*")):
        raise OutputError(
            f"{folder} exists, and holds no training to resume. Choose a new or empty folder."
        )


@contextmanager
def claimed(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """`settings` must be those of the run that the folder holds, if any."""
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder / WORK / _LOCK, wait=False, create=True))
            except BlockingIOError:
                raise OutputError(
                    f"Another train-draft is writing {folder}. Wait for it."
                ) from None
            _record(folder, {name: hash_json(value) for name, value in settings.items()})
            yield
    except OSError as error:
        raise OutputError(f"Cannot write {folder}: {error.strerror or error}.") from error


def _record(folder: Path, digests: dict[str, str]) -> None:
    record = folder / WORK / _RECORD
    if record.exists():
        earlier = read_json(record)
        changed = [name for name in digests if earlier.get(name) != digests[name]]
        if not changed:
            return
        # A run that was refused before it had made anything does not hold the folder.
        made = (path for path in record.parent.iterdir() if path != record and path.is_file())
        if any(path.stat().st_size for path in made):
            names = ", ".join(changed).replace("entries", "text")
            raise OutputError(
                f"{folder} holds a training run that differs in: {names}. Repeat its settings to "
                "resume it, or choose another folder."
            )
    with staged_file(record) as path:
        write_json(path, digests)
