"""Downloading from the Hugging Face Hub, into its usual cache."""

import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from modelkiln.contract import DamagedFileError, InputError, progress
from modelkiln.contract.output import NO_ROOM, cannot_write
from modelkiln.export.hub_cache import cached
from modelkiln.export.layout import (
    CONFIG,
    is_index,
    require_config,
    shard_names,
    small_files,
    weights_entry,
)


def download(repo: str, revision: str | None, check: Callable[[Path], object] | None) -> Path:
    """The model's snapshot, with all that export reads. Without a network the cache serves.

    `check` is given the folder once it has config.json, before any weights move.
    """
    with _explained(repo, revision):
        folder = _snapshot_with_config(repo, revision)
        sizes = _listing(repo, folder.name)
        if sizes is None:  # offline, with a snapshot that another program fetched file by file
            sizes = {path.name: 0 for path in folder.iterdir()}
        require_config(repo, sizes)
        if check:
            check(folder)
        weights = [entry := weights_entry(repo, sizes)]
        if is_index(entry):
            _fetch(repo, folder, {entry: sizes[entry]}, f"Downloading {entry}")
            weights = shard_names(folder / entry)
        if missing := [name for name in weights if name not in sizes]:
            raise DamagedFileError(f"{repo} lacks {', '.join(missing)}, which its {entry} lists.")
        wanted = {name: sizes[name] for name in (*small_files(sizes), *weights)}
        _fetch(repo, folder, wanted, f"Downloading {repo}")
    return folder


def _snapshot_with_config(repo: str, revision: str | None) -> Path:
    import httpx2
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return _served_snapshot(repo, revision)
    except (httpx2.TransportError, LocalEntryNotFoundError) as error:
        # huggingface_hub turns to its cache for only some network faults, which vary by version,
        # and never once it has heard of a newer commit.
        if folder := cached(repo, revision):
            progress.note(f"Using the cached {repo}: the Hub is out of reach ({_reason(error)}).")
            return folder
        raise


def _served_snapshot(repo: str, revision: str | None) -> Path:
    """A mirror's record of a branch can be ahead of the files that it holds."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return _snapshot(repo, revision)
    except errors.LocalEntryNotFoundError as error:
        if _status(error) != HTTPStatus.NOT_FOUND or not (commit := _config_commit(repo, revision)):
            raise
    folder = _snapshot(repo, commit)
    hf_hub_download(repo, CONFIG, revision=revision)  # which points the cache's branch at it
    progress.note(
        f"Using commit {folder.name[:7]} of {repo}: the Hub announces another, but lacks its files."
    )
    return folder


def _config_commit(repo: str, revision: str | None) -> str | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(repo, CONFIG, revision=revision)).commit_hash
    except errors.HfHubHTTPError:
        return None


def _snapshot(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    quiet = _reporter(None)
    return Path(
        snapshot_download(repo, revision=revision, allow_patterns=[CONFIG], tqdm_class=quiet)
    )


def _listing(repo: str, commit: str) -> dict[str, int] | None:
    """The size of each file in the commit, as the cache recorded it."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return {file.path: file.size for file in get_cached_repo_tree(repo, revision=commit)}
    except CachedRepoTreeNotFoundError:
        return None


def _fetch(repo: str, folder: Path, sizes: Mapping[str, int], title: str) -> None:
    from huggingface_hub import hf_hub_download

    absent = [name for name in sizes if not (folder / name).exists()]
    if not absent:
        return
    total = sum(sizes[name] for name in absent)
    with progress.stage(f"{title} ({total / 1e6:,.1f} MB)", total) as advance:
        for name in absent:
            hf_hub_download(repo, name, revision=folder.name, tqdm_class=_reporter(advance))


def _reporter(advance: progress.Advance | None) -> type[Any]:
    """A class for huggingface_hub's bars that draws nothing and passes on the bytes written."""
    from huggingface_hub.utils.tqdm import tqdm

    class Reporter(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if advance and n:
                advance(int(n))

        def update_transfer(self, n: float | None = 1) -> None:
            """Takes the count of bytes received, which would otherwise reach `update` too."""

    return Reporter


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    import httpx2
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated. Accept its terms on its Hub page, then run `hf auth login` "
            "or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{repo} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repo} has no revision {revision or 'main'!r}. Name a branch, tag or commit."
        ) from error
    except errors.HFValidationError as error:
        raise InputError(f"{repo} is neither a folder nor a valid Hub id. {error}") from error
    except (errors.LocalEntryNotFoundError, httpx2.HTTPError, errors.XetDownloadError) as error:
        raise InputError(
            f"{repo} is not a folder, is not in the Hub cache in full, and could not be "
            f"downloaded ({_reason(error)}). Check the name and the network, then try again."
        ) from error
    except OSError as error:
        if error.errno not in (*NO_ROOM, errno.EROFS):
            raise
        raise cannot_write(Path(constants.HF_HUB_CACHE), error.errno or 0) from error


def _reason(error: BaseException) -> str:
    from huggingface_hub import errors, is_offline_mode

    if is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    if status := _status(error):
        return f"the Hub answered with status {status}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    return str(error).partition("\n")[0] or type(error).__name__


def _status(error: BaseException) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    answers = (one for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError))
    return next((one.response.status_code for one in answers), None)
