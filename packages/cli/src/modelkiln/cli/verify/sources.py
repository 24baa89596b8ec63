"""Finding what a subject was made from: its checkpoint, or else its fp32 graphs."""

import filecmp
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelkiln.cli.verify.subjects import THREE_PARTS, Subject, files_of, find_subjects
from modelkiln.contract import Bundle, InputError, ModelkilnError
from modelkiln.contract.bundle import UNQUANTIZED, VISION, WHOLE
from modelkiln.contract.manifest import MANIFEST, Manifest, stamp
from modelkiln.export import export
from modelkiln.export.checkpoint import locate
from modelkiln.export.tracing import extra

_FP32_FOLDER = "folder_with_fp32"
# The options of export that change a graph's inputs.
_SIZES = ("max_length", "image_size", "image_position", "input_size")

Record = dict[str, Any]


class NoSource(InputError):
    """Nothing but the subject itself is there to compare it with."""


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    graphs: dict[str, Path] = field(default_factory=dict)  # none for a checkpoint
    notes: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return "graph" if self.graphs else "checkpoint"


def find_source(subject: Subject, named: str | None, scratch: Path) -> Source:
    """`scratch` is where to export a checkpoint, when there is no torch to run it."""
    if named is not None:
        return _named(subject, named, scratch)
    records = list(_records(subject.manifest.source if subject.manifest else {}))
    identity = next((record for record in records if "files" in record), None)
    has_torch, notes, refusal = not extra.missing(extra.FOR_CHECKPOINTS), [], ""
    if identity and has_torch:
        try:
            return _recorded_checkpoint(identity)
        except ModelkilnError as error:
            notes.append(f"The checkpoint is not used: {error}")
    elif identity:
        notes.append(f"To compare with the checkpoint itself: {extra.install_command()}")

    def candidates() -> Iterator[Source | None]:
        nonlocal refusal
        for folder in (subject.folder, *_relatives(subject, records)):
            try:
                yield _graphs(subject, folder)
            except ModelkilnError as error:
                refusal = refusal or str(error)
        if identity and not has_torch and "trace" not in subject.options:
            try:
                yield _exported(subject, _recorded_checkpoint(identity), scratch)
            except ModelkilnError as error:
                refusal = refusal or str(error)

    found = None
    for source in filter(None, candidates()):
        found = source
        if not source.notes:  # one that has changed since it was written is the last resort
            break
    if found is None:
        reason = refusal or f"{subject.folder} leads to no checkpoint and no fp32 graph."
        raise NoSource(" ".join([reason, "Name a source with --source.", *notes]))
    return replace(found, notes=(*notes, *found.notes))


def _named(subject: Subject, named: str, scratch: Path) -> Source:
    path = Path(named).expanduser() if named.startswith("~/") else Path(named)
    has_weights = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*"))
    if path.is_file() or (not has_weights and Bundle(path).parts) or (path / MANIFEST).exists():
        if source := _graphs(subject, path):
            return source
        raise InputError(
            f"{named} has no fp32 graph for each of {', '.join(_wanted(subject))}. "
            "Name the checkpoint, or the bundle that was exported from it."
        )
    if "trace" in subject.options:
        extra.require(extra.FOR_CHECKPOINTS, "Comparing a traced graph with its checkpoint")
    checkpoint = Source(named, locate(named, prefer_cached=True, check=None).folder)
    if extra.missing(extra.FOR_CHECKPOINTS):
        return _exported(subject, checkpoint, scratch)
    return checkpoint


def _records(source: Any) -> Iterator[Record]:
    """Each stage keeps what its own input was made from under `origin`."""
    while isinstance(source, dict):
        yield source
        source = source.get("origin")


def _recorded_checkpoint(identity: Record) -> Source:
    if name := identity.get("hub_id"):
        found = locate(name, identity.get("commit"), prefer_cached=True, check=None)
        return Source(f"{name} at {found.folder.name[:12]}", found.folder)
    folder = locate(Path(str(identity.get("folder"))), check=None).folder
    files = identity["files"]
    # Of a stamp, the size and the time of the last write outlast a change of owner or mode.
    touched = [
        name
        for name in files
        if not (folder / name).exists() or stamp(folder / name)[:2] != files[name][:2]
    ]
    note = f"The checkpoint's {', '.join(touched)} may have changed since the export."
    return Source(str(folder), folder, notes=(note,) if touched else ())


def _exported(subject: Subject, checkpoint: Source, scratch: Path) -> Source:
    folder = scratch / "bundle"
    if not folder.exists():  # one serves every mode
        names = ("dialect", "layout", *_SIZES)
        export(
            checkpoint.folder, folder, **{k: v for k, v in subject.options.items() if k in names}
        )
    if (source := _graphs(subject, folder)) is None:
        raise InputError(f"{checkpoint.name} does not export to {', '.join(_wanted(subject))}.")
    return replace(source, name=f"exported anew from {checkpoint.name}", notes=checkpoint.notes)


def _relatives(subject: Subject, records: list[Record]) -> Iterator[Path]:
    """The bundles that the subject descends from: where quantize found one, and beside it."""
    named = [Path(str(one[_FP32_FOLDER]), MANIFEST) for one in records if _FP32_FOLDER in one]
    for path in (*named, *sorted(subject.folder.absolute().parent.glob(f"*/{MANIFEST}"))):
        manifest = None
        with suppress(ModelkilnError, OSError):
            manifest = Manifest.read(path.parent, "bundle")
        if (
            manifest is not None
            and manifest.source
            and manifest.source in records
            and all(manifest.options.get(k) == subject.options.get(k) for k in ("trace", *_SIZES))
        ):
            yield path.parent


def _wanted(subject: Subject) -> tuple[str, ...]:
    if subject.plan is None:
        return tuple(subject.graphs)
    return THREE_PARTS if VISION in subject.graphs else (WHOLE,)


def _graphs(subject: Subject, path: Path) -> Source | None:
    wanted = _wanted(subject)
    if path.is_file():
        folder = find_subjects(path)[0].folder
        graphs = {wanted[0]: path.absolute()}
    else:
        folder, parts = path, Bundle(path).parts
        graphs = {p: parts[p][UNQUANTIZED] for p in wanted if UNQUANTIZED in parts.get(p, ())}
    if len(graphs) != len(wanted):
        return None
    own, theirs = subject.files, files_of(graphs)
    if len(own) == len(theirs) and all(map(_same_content, own, theirs)):
        raise NoSource(
            f"The only source found for {own[0]} is {'itself' if own == theirs else 'a copy'}, "
            "which would prove nothing."
        )
    manifest = Manifest.read(folder) if (folder / MANIFEST).exists() else None
    altered = Subject(folder, manifest, UNQUANTIZED, graphs).altered()
    notes = tuple(f"The source's {file} has changed since it was written." for file in altered)
    return Source(", ".join(map(str, graphs.values())), folder, graphs, notes)


def _same_content(one: Path, other: Path) -> bool:
    filecmp.clear_cache()
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)
