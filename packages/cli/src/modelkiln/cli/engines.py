"""From any MODEL to a loaded engine, through the cache."""

import os
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from modelkiln.cli.engine_cache import cached_engine, checked_engine
from modelkiln.cli.sources import DEFAULT_MODE, Source, find_source
from modelkiln.contract import InputError
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import Engine
from modelkiln.engine.limits import DEFAULT_TREE_SIZE, MAX_RANK
from modelkiln.engine.plan import PLAN, Plan
from modelkiln.engine.prompting import Flags
from modelkiln.engine.request import Request
from modelkiln.engine.runners.choice import load_runner
from modelkiln.engine.sessions import decoder_manifest
from modelkiln.engine.speculation.choice import NAMES, is_engine
from modelkiln.engine.text.tokenizer import TEXT_ONLY

T = TypeVar("T")

_BATCH_SIZE = 1
# Qwen's configs would give a phone's photograph ten times as many, which is 40 times the
# arithmetic. No SmolVLM goes past this.
_IMAGE_TOKENS = 1536


def open_engine(model: str, mode: str | None, flags: Flags) -> Engine:
    """The engine that `model` is, or else the one made from it."""
    engine = _with_engine(model, mode, flags, None, _load)
    if flags.image and not engine.takes_images:
        engine.close()
        raise InputError(TEXT_ONLY)
    return engine


def find_engine(
    model: str, mode: str | None, flags: Flags, batch_size: int | None, usual_size: int
) -> tuple[Path, Flags]:
    """Its folder, and the flags to load it with. `usual_size` stands in for no `batch_size`."""

    def found(folder: Path, flags: Flags) -> tuple[Path, Flags]:
        return checked_engine(folder), _with_image_limit(folder, flags)

    return _with_engine(model, mode, flags, batch_size, found, usual_size)


def _with_engine(
    model: str,
    mode: str | None,
    flags: Flags,
    batch_size: int | None,
    use: Callable[[Path, Flags], T],
    usual_size: int = _BATCH_SIZE,
) -> T:
    # Wrong settings are refused before any download.
    thread_count(flags.threads)
    load_runner(flags.runner)
    _check_drafter(flags.speculation)
    folder = _folder(model)
    if folder is not None and is_engine(folder):
        _check_built_with(model, folder, mode, batch_size)
        return use(folder, _with_draft(flags))
    options = _build_options(model, flags, batch_size or usual_size)
    source = _source(model, folder, mode, flags.provider)
    if (flags.image or flags.max_image_tokens) and not source.takes_images:
        raise InputError(TEXT_ONLY)
    flags = _with_draft(flags)
    return cached_engine(source, options, flags.threads, lambda entry: use(entry, flags))


def _check_built_with(model: str, folder: Path, mode: str | None, batch_size: int | None) -> None:
    if mode is None and batch_size is None:
        return
    manifest = decoder_manifest(folder)
    manifest.check_content(folder, PLAN)
    plan = Plan.read(folder / PLAN)
    for what, flag, asked, built in [
        ("mode", "--mode", mode, plan.mode),
        ("batch size", "--max-batch-size", batch_size, plan.limits.max_batch_size),
    ]:
        if asked not in (None, built):
            raise InputError(
                f"{model} is an engine of {what} {built}, not {asked}. "
                f"Leave {flag} out, or name the model that it was made from."
            )


def _source(model: str, folder: Path | None, mode: str | None, name: str | None) -> Source:
    """In the dialect, and by default the mode, that suit the provider of that name."""
    if name is None:
        return find_source(model, folder, mode)
    from modelkiln.contract.providers import check_starts, find_provider, runtime

    provider = find_provider(name)
    check_starts(provider)
    source = find_source(model, folder, mode, provider.mode or DEFAULT_MODE)
    # What a provider compiled is of no use to another version of it.
    version = {"onnxruntime": runtime().__version__} if provider.compiles else {}
    return replace(source, dialect=provider.dialect, identity=source.identity | version)


def _folder(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - pathlib's raises on an unknown user
    return path.resolve() if model and path.is_dir() else None


def _check_drafter(name: str) -> None:
    """A word with no slash is likelier a misspelt drafter than a Hub id."""
    if name not in NAMES and "/" not in name and _folder(name) is None:
        raise InputError(
            f"--speculation must be {', '.join(NAMES)}, or a smaller model's folder or Hub id "
            f"(owner/name), not {name!r}."
        )


def _with_draft(flags: Flags) -> Flags:
    """With an engine in place of a draft model that is not yet one."""
    model, folder = flags.speculation, _folder(flags.speculation)
    if model in NAMES:
        return flags
    if folder is None or not is_engine(folder):
        source = find_source(model, folder, None)
        folder = cached_engine(
            source, {"max_batch_size": _BATCH_SIZE}, flags.threads, checked_engine
        )
    return _changed(flags, speculation=str(folder))


def _changed(flags: Flags, **changes: object) -> Flags:
    flags = copy(flags)  # `replace` would check them again, and repeat their notes
    vars(flags).update(changes)
    return flags


def _build_options(model: str, flags: Flags, batch_size: int) -> dict[str, Any]:
    """What the engine must be built with for these flags."""
    if flags.speculation == "eagle" or (flags.speculation == "auto" and flags.tree_size):
        raise InputError(
            f"{model} is no engine, so it has no EAGLE draft to make a tree. Set --speculation to "
            "lookup or a smaller model, or build an engine with --eagle-base and --eagle-draft."
        )
    if flags.provider is not None and flags.speculation not in ("auto", "none"):
        raise InputError("--provider is for onnxruntime, which cannot speculate. Leave out either.")
    options: dict[str, Any] = {"max_batch_size": batch_size}
    if flags.adapter is not None:
        options["max_lora_rank"] = MAX_RANK  # a limit costs nothing until it is used
    if flags.tree_size is not None and flags.tree_size > DEFAULT_TREE_SIZE:
        options["max_verify_tree_size"] = flags.tree_size
    if flags.provider is not None:
        from modelkiln.contract.providers import find_provider

        options["provider"] = str(find_provider(flags.provider))
    Request(Path(), Path(), **options)
    return options


def _load(folder: Path, flags: Flags) -> Engine:
    return _with_image_limit(folder, flags).load(folder)


def _with_image_limit(folder: Path, flags: Flags) -> Flags:
    if flags.max_image_tokens is None and "vision_mode" in Manifest.read(folder, "engine").options:
        return _changed(flags, max_image_tokens=_IMAGE_TOKENS)
    return flags
