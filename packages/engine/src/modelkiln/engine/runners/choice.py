"""Which runner an engine gets."""

import os
import struct
from pathlib import Path

from modelkiln.contract.errors import RunnerError
from modelkiln.contract.variants import choose_variant, find_variants, usable_variants
from modelkiln.engine import _native

# 64-bit, little-endian: the magic, then the section table's offset, entry size and entries.
_ELF_HEADER = struct.Struct("<6s34xQ10x2H")


def available() -> list[str]:
    """The names of the runners that this machine can run. The first is the default."""
    names = (variant.name for folder in _folders() for variant in usable_variants(folder))
    return list(dict.fromkeys(names))


def load_runner(name: str | None) -> _native.Runner:
    """The runner called `name`, else the one that MODELKILN_RUNNER names, else the best."""
    if name is None:
        name = os.environ.get("MODELKILN_RUNNER") or "auto"
    folders = _folders()
    if name == "auto":
        holding = (folder for folder in folders if usable_variants(folder))
        variant = choose_variant(next(holding, folders[-1]))
    else:
        holding = (f for f in folders if any(found.name == name for found in find_variants(f)))
        folder = next(holding, None)
        if folder is None:
            raise RunnerError(
                f"There is no runner called {name!r}. "
                f"This machine can run: {', '.join(available()) or 'none'}."
            )
        variant = choose_variant(folder, name)
    try:
        if not _is_truncated(variant.library):
            return _native.Runner(os.fsencode(variant.library))
        problem = "it is truncated"
    except OSError as error:
        problem = str(error.strerror)
    except _native.Failure as failure:
        problem = failure.args[1]
    raise RunnerError(
        f"The runner {variant.library} does not load: {problem}. "
        "Build or install it again, or choose another with --runner."
    )


def _is_truncated(library: Path) -> bool:
    """dlopen would die of SIGBUS on it. A whole ELF file reaches the end of its section table."""
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size)
    if len(header) < _ELF_HEADER.size:
        return True
    magic, start, entry_size, entries = _ELF_HEADER.unpack(header)
    return bool(magic == b"\x7fELF\2\1" and library.stat().st_size < start + entry_size * entries)


def _folders() -> list[Path]:
    """Those on MODELKILN_RUNNER_PATH, then the one installed beside the loader."""
    listed = os.environ.get("MODELKILN_RUNNER_PATH", "").split(os.pathsep)
    folders = [Path(entry) for entry in listed if entry]
    for folder in folders:
        if not find_variants(folder):
            raise RunnerError(f"MODELKILN_RUNNER_PATH names {folder}, which holds no runners.")
    return [*folders, Path(_native.__file__).resolve().parent / "runners"]
