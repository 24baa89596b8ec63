"""From any MODEL to a loaded engine, through the cache.

An entry is `engines/<model>-<mode>-<slot>-<content>`. The slot is a hash of the model's place, the
options and the format version. It holds one engine, so a changed model replaces its old one.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from modelkiln.cli.locks import locked
from modelkiln.cli.sources import Source, context_length, find_source
from modelkiln.contract import Bundle, DamagedFileError, InputError, progress
from modelkiln.contract.bundle import UNQUANTIZED, VISION
from modelkiln.contract.cache import cache_root
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.manifest import FORMAT_VERSIONS, MANIFEST, Manifest, hash_json
from modelkiln.engine import Engine, build
from modelkiln.engine.runners.choice import load_runner
from modelkiln.engine.text.tokenizer import TEXT_ONLY, check_text_files

_BATCH_SIZE = 1
# Qwen's configs would give a phone's photograph ten times as many, which is 40 times the
# arithmetic. No SmolVLM goes past this.
_IMAGE_TOKENS = 1536
_VISION_MODE = "q8w"


def open_engine(
    model: str,
    mode: str | None,
    *,
    threads: int | None,
    runner: str | None,
    max_image_tokens: int | None = None,
    for_images: bool = False,
) -> Engine:
    """The engine that `model` is, or else the one made from it."""
    # Wrong settings are refused before any download.
    thread_count(threads)
    load_runner(runner)
    load = partial(_load, threads=threads, runner=runner, max_image_tokens=max_image_tokens)
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - pathlib's raises on an unknown user
    folder = path.resolve() if model and path.is_dir() else None
    if folder is None or not (folder / MANIFEST).exists() or Manifest.read(folder).kind != "engine":
        source = find_source(model, folder, mode)
        if (for_images or max_image_tokens) and not source.takes_images:
            raise InputError(TEXT_ONLY)
        return _cached(source, load, threads)
    engine = load(folder)
    if for_images and not engine.takes_images:
        engine.close()
        raise InputError(TEXT_ONLY)
    if mode not in (None, engine.mode):
        engine.close()
        raise InputError(
            f"{model} is an engine of mode {engine.mode}, not {mode}. "
            "Leave --mode out, or name the model that it was made from."
        )
    return engine


def _load(
    folder: Path, threads: int | None, runner: str | None, max_image_tokens: int | None
) -> Engine:
    if max_image_tokens is None and "vision_mode" in Manifest.read(folder, "engine").options:
        max_image_tokens = _IMAGE_TOKENS
    return Engine.load(folder, threads, runner, max_image_tokens=max_image_tokens)


def _cached(source: Source, load: Callable[[Path], Engine], threads: int | None) -> Engine:
    label = re.sub(r"[^\w.-]", "_", f"{Path(source.name).name[:40]}-{source.mode}", flags=re.ASCII)
    options = {"mode": source.mode, "max_batch_size": _BATCH_SIZE}
    slot = f"{label}-{hash_json([source.name, options, FORMAT_VERSIONS])[:16]}"
    entry = cache_root() / "engines" / f"{slot}-{hash_json(source.identity)[:16]}"
    if (entry / MANIFEST).exists():
        # An entry appears whole or not at all, so a reader needs no lock and no write access.
        with suppress(DamagedFileError, FileNotFoundError):
            return load(entry)
    with locked(slot, "build this engine"):
        if (entry / MANIFEST).exists():
            try:
                return load(entry)
            except DamagedFileError:
                progress.note(f"The cached engine {entry} is damaged. Making it again.")
        if entry.exists():
            shutil.rmtree(entry)
        _make(source, entry, threads)
        for outdated in set(entry.parent.glob(f"{slot}-*")) - {entry}:
            shutil.rmtree(outdated)
        progress.note(f"Cached the engine in {entry}")
        return load(entry)


def _make(source: Source, entry: Path, threads: int | None) -> None:
    """Each bundle made on the way is deleted once the next stage has read it."""
    from modelkiln.contract.output import scratch_folder
    from modelkiln.engine.vision.processor import Processor
    from modelkiln.export import export

    with scratch_folder(entry) as scratch:
        bundle, exported, vision_mode = source.content, scratch / "exported", None
        if not isinstance(bundle, Bundle):
            tokenizer = check_text_files(Path(bundle))
            if source.takes_images:
                Processor(Path(bundle), tokenizer)  # finds a fault early, in the user's own file
            bundle = export(bundle, exported)
        if source.mode not in bundle.graphs:
            bundle, vision_mode = _quantized(bundle, scratch / "quantized", source.mode, threads)
            shutil.rmtree(exported, ignore_errors=True)
        # The model's whole context costs little, as cache pages take memory only once they fill.
        positions = context_length(bundle.path)
        build(
            bundle,
            entry,
            mode=source.mode,
            max_input_len=positions,
            max_kv_cache_capacity=positions,
            max_batch_size=_BATCH_SIZE,
            vision_mode=vision_mode,
        )


def _quantized(
    bundle: Bundle, output: Path, mode: str, threads: int | None
) -> tuple[Bundle, str | None]:
    """Also the vision encoder's mode, if it has its own.

    An encoder's time goes on arithmetic, not on reading weights, so 4 bits only cost it accuracy.
    """
    from modelkiln.quantize import quantize
    from modelkiln.quantize.settings import MODES

    if UNQUANTIZED not in bundle.parts.get(VISION, ()) or MODES[mode].bits != 4:
        return quantize(bundle, output, mode, threads=threads), None
    quantize(bundle, output, mode, threads=threads, parts=sorted(bundle.parts.keys() - {VISION}))
    return quantize(bundle, output, _VISION_MODE, threads=threads, parts=[VISION]), _VISION_MODE
