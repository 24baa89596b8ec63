"""Downloading from the Hugging Face Hub, into its usual cache."""

import errno
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from modelkiln.contract import DamagedFileError, InputError, progress
from modelkiln.contract.output import NO_ROOM, cannot_write
from modelkiln.export.hub_cache import cached, record
from modelkiln.export.layout import (
    CONFIG,
    is_index,
    no_config,
    require_config,
    shard_names,
    small_files,
    weights_entry,
)

_COMMIT = re.compile("[0-9a-f]{40}")
_PATIENT_SECONDS = 60


def download(repo: str, revision: str | None, check: Callable[[Path], object] | None) -> Path:
    """The model's snapshot, with all that export reads. If the Hub fails, the cache serves.

    `check` is given the folder once it has config.json, before any weights move.
    """
    from huggingface_hub import errors, is_offline_mode

    with _explained(repo, revision):
        try:
            return _update(repo, revision, check)
        except _faults() as error:
            folder = cached(repo, revision, allow_unlisted=True)
            if folder is None or isinstance(error, errors.RevisionNotFoundError):
                raise
            if not is_offline_mode():
                doubt = "" if cached(repo, revision) else " It may lack some of the model's files."
                progress.note(f"Using the cached {repo}: no update ({_reason(error)}).{doubt}")
    if check:
        check(folder)
    return folder


def _update(repo: str, revision: str | None, check: Callable[[Path], object] | None) -> Path:
    folder, sizes = _listed_snapshot(repo, _commit(repo, revision))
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
    record(repo, revision, folder.name)  # last, so that a failure keeps the earlier model in use
    return folder


def _commit(repo: str, revision: str | None) -> str:
    """The commit that files are served from. A mirror's record of a branch can be ahead of it."""
    from huggingface_hub import errors

    if revision and _COMMIT.fullmatch(revision):
        return revision
    try:
        commit = _commit_of_config(repo, revision)
    except errors.RemoteEntryNotFoundError as error:
        raise no_config(repo) from error
    if not commit or not _COMMIT.fullmatch(commit):
        raise errors.LocalEntryNotFoundError("the server's answer names no commit")
    return commit


def _commit_of_config(repo: str, revision: str | None) -> str | None:
    """A slow or busy Hub is asked again, unless the cache can serve at once."""
    import httpx2
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repo, CONFIG, revision=revision)
    try:
        return get_hf_file_metadata(url).commit_hash
    except httpx2.HTTPError as error:
        status = _status(error) or 0
        busy = status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        passing = busy or isinstance(error, httpx2.ReadTimeout)
        if not passing or cached(repo, revision, allow_unlisted=True):
            raise
    timeout = max(constants.HF_HUB_ETAG_TIMEOUT, _PATIENT_SECONDS)
    return get_hf_file_metadata(url, timeout=timeout, retry_on_errors=True).commit_hash


def _listed_snapshot(repo: str, commit: str) -> tuple[Path, dict[str, int]]:
    """The commit's folder with config.json in it, and the size of each file in the commit."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    quiet = _reporter(None)
    folder = snapshot_download(repo, revision=commit, allow_patterns=[CONFIG], tqdm_class=quiet)
    try:
        files = get_cached_repo_tree(repo, revision=commit)
    except errors.CachedRepoTreeNotFoundError:  # the folder is one that another program began
        raise errors.LocalEntryNotFoundError("no list of its files could be had or saved") from None
    return Path(folder), {file.path: file.size for file in files}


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


def _faults() -> tuple[type[Exception], ...]:
    """What is raised when the Hub is out of reach or does not give what was asked."""
    import httpx2
    from huggingface_hub import errors

    return (
        httpx2.HTTPError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        errors.XetDownloadError,
    )


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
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
    except _faults() as error:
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
    if isinstance(error, errors.GatedRepoError | errors.RepositoryNotFoundError):
        return "the Hub refused access; run `hf auth login` or set HF_TOKEN"
    if status := _status(error):
        return f"the Hub answered with status {status}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    return str(error).partition("\n")[0] or type(error).__name__


def _status(error: BaseException) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    answers = (one for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError))
    return next((one.response.status_code for one in answers), None)
