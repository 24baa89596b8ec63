"""Reading packed weights into memory."""

import mmap
from contextlib import suppress
from pathlib import Path

from modelkiln.contract.errors import LimitError
from modelkiln.contract.manifest import Manifest, hash_chunks
from modelkiln.engine.plan import WEIGHTS


def read_weights(folder: Path, manifest: Manifest) -> memoryview:
    """The weights, checked against the manifest.

    They are copied, not mapped: only anonymous memory gets huge pages, and decoding streams from
    those about half again as fast.
    """
    size = manifest.files[WEIGHTS].size
    try:
        arena = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise LimitError(
            f"There is not enough memory for the {size / 1e6:,.0f} MB of {folder / WEIGHTS}. "
            "Use a smaller model or mode."
        ) from error
    with suppress(AttributeError, OSError):  # a system without them
        arena.madvise(mmap.MADV_HUGEPAGE)
    weights = memoryview(arena)[:size]
    with (folder / WEIGHTS).open("rb") as file:
        file.readinto(weights)
    manifest.check_content(folder, WEIGHTS, hash_chunks([weights]))
    return weights
