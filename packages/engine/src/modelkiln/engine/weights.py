"""Reading packed weights into memory."""

import mmap
from contextlib import suppress
from pathlib import Path

from modelkiln.contract.errors import LimitError
from modelkiln.contract.manifest import Manifest, hash_chunks
from modelkiln.engine.plan import WEIGHTS


def read_weights(folder: Path, manifest: Manifest, name: str = WEIGHTS) -> memoryview:
    """The weights, checked against the manifest. They are copied, not mapped, for huge pages."""
    manifest.check_sizes(folder, [name])
    size = manifest.files[name].size
    try:
        weights = memoryview(huge_pages(max(size, 1)))[:size]
    except OSError as error:
        raise LimitError(
            f"There is not enough memory for the {size / 1e6:,.0f} MB of {folder / name}. "
            "Use a smaller model or mode."
        ) from error
    with (folder / name).open("rb") as file:
        file.readinto(weights)
    manifest.check_content(folder, name, hash_chunks([weights]))
    return weights


def huge_pages(size: int) -> mmap.mmap:
    """Only anonymous memory gets them. Decoding streams from those about half again as fast."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # a system without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
