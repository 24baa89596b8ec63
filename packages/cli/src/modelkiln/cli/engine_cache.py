"""Engines in the cache, and making one that is not there.

An entry is `engines/<model>-<mode>-<slot>-<content>`. The slot is a hash of the model's place, the
options and the format version. It holds one engine, so a changed model replaces its old one.
"""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from modelkiln.cli.sources import Source
from modelkiln.contract import Bundle, DamagedFileError, progress
from modelkiln.contract.bundle import UNQUANTIZED, VISION
from modelkiln.contract.cache import cache_lock, cache_root
from modelkiln.contract.manifest import FORMAT_VERSIONS, MANIFEST, Manifest, hash_json
from modelkiln.engine.request import Request
from modelkiln.engine.text.tokenizer import check_text_files

T = TypeVar("T")

_VISION_MODE = "q8w"


def checked_engine(entry: Path) -> Path:
    manifest = Manifest.read(entry, "engine")
    for name in manifest.files:
        manifest.check_content(entry, name)
    return entry


def cached_engine(
    source: Source, options: dict[str, Any], threads: int | None, load: Callable[[Path], T]
) -> T:
    label = re.sub(r"[^\w.-]", "_", f"{Path(source.name).name[:40]}-{source.mode}", flags=re.ASCII)
    options = {"mode": source.mode, **options}
    slot = f"{label}-{hash_json([source.name, options, FORMAT_VERSIONS])[:16]}"
    entry = cache_root() / "engines" / f"{slot}-{hash_json(source.identity)[:16]}"
    if (entry / MANIFEST).exists():
        _tidy(entry, slot)
        # An entry appears whole or not at all, so a reader needs no lock and no write access.
        with suppress(DamagedFileError, FileNotFoundError):
            return load(entry)
    with cache_lock(slot, "build this engine"):
        if (entry / MANIFEST).exists():
            try:
                checked_engine(entry)  # the damage may instead be an adapter's or a draft's
            except DamagedFileError:
                progress.note(f"The cached engine {entry} is damaged. Making it again.")
            else:
                return load(entry)
        from modelkiln.contract.leftovers import discard

        if entry.exists():
            discard(entry)
        _make(source, entry, options, threads)
        for outdated in set(entry.parent.glob(f"{slot}-*")) - {entry}:
            discard(outdated)
        progress.note(f"Cached the engine in {entry}")
        return load(entry)


def _tidy(entry: Path, slot: str) -> None:
    """Remove what killed runs left. A newer engine in the slot is a parallel run's."""
    with suppress(OSError):
        others = [one for one in entry.parent.iterdir() if one.name.startswith((".", f"{slot}-"))]
        if others == [entry]:
            return
        from modelkiln.contract.leftovers import discard, sweep

        sweep(entry.parent)
        for other in entry.parent.glob(f"{slot}-*"):
            if other.stat().st_mtime_ns < entry.stat().st_mtime_ns:
                discard(other)


def _make(source: Source, entry: Path, options: dict[str, Any], threads: int | None) -> None:
    """Each bundle made on the way is deleted once the next stage has read it."""
    from modelkiln.contract.output import scratch_folder
    from modelkiln.engine.backends import build_engine
    from modelkiln.engine.vision.processor import Processor
    from modelkiln.export import export

    with scratch_folder(entry) as scratch:
        bundle, exported, vision_mode = source.content, scratch / "exported", None
        if not isinstance(bundle, Bundle):
            tokenizer = check_text_files(Path(bundle))
            if source.takes_images:
                Processor(Path(bundle), tokenizer)  # finds a fault early, in the user's own file
            bundle = export(bundle, exported, dialect=source.dialect)
        if not source.has_mode and source.mode != UNQUANTIZED:
            bundle, vision_mode = _quantized(bundle, scratch / "quantized", source.mode, threads)
            shutil.rmtree(exported, ignore_errors=True)
        # The model's whole context costs little, as cache pages take memory only once they fill.
        build_engine(
            Request(bundle.path, entry, vision_mode=vision_mode, whole_context=True, **options)
        )


def _quantized(
    bundle: Bundle, output: Path, mode: str, threads: int | None
) -> tuple[Bundle, str | None]:
    """Also the vision encoder's mode, if it has its own.

    An encoder's time goes on arithmetic, not on reading weights, so 4 bits only cost it accuracy.
    """
    from modelkiln.quantize import quantize
    from modelkiln.quantize.modes import MODES

    if UNQUANTIZED not in bundle.parts.get(VISION, ()) or MODES[mode].bits != 4:
        return quantize(bundle, output, mode, threads=threads), None
    quantize(bundle, output, mode, threads=threads, parts=sorted(bundle.parts.keys() - {VISION}))
    return quantize(bundle, output, _VISION_MODE, threads=threads, parts=[VISION]), _VISION_MODE
