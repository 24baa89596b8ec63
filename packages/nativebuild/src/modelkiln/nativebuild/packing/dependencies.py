"""The shared libraries that a payload carries."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from modelkiln.contract import DamagedFileError, ToolError
from modelkiln.contract.cpu import read_system_file
from modelkiln.nativebuild.packing.elf import Library, read_library

_NEVER_CARRIED = (
    # The C library, and what every process shares with it.
    *("ld-linux*", "libc.so*", "libm.so*", "libmvec.so*", "libdl.so*", "libpthread.so*"),
    *("librt.so*", "libutil.so*", "libresolv.so*", "libanl.so*", "libnsl.so.1"),
    *("libgcc_s.so*", "libstdc++.so*", "libz.so*"),
    # Loaded by the Python that imports the payload.
    *("libpython3*", "libtvm_ffi.so*"),
    # Drivers, which must match the machine's kernel and hardware.
    *("libcuda.so*", "libnvidia-*", "libdrm*", "libze_loader.so*", "libze_intel_*"),
    *("libigdrcl.so*", "libintelocl.so*"),
)
# Libraries that a run time opens by name, which no ELF header lists.
_OPENED_LATER = {"oneapi": ("libur_adapter_*.so.0", "libpi_*.so")}


def carried_libraries(
    own: Sequence[Path], backend: str, machine: str, runtime_dirs: Sequence[Path]
) -> dict[str, Path]:
    """By the name that it is loaded under, each library that the variant's `own` ones need."""
    patterns = _OPENED_LATER.get(backend, ())
    found = {
        path.name: path
        for folder in reversed(runtime_dirs)
        for pattern in patterns
        for path in folder.glob(pattern)
    }
    pending = [*own, *found.values()]
    while pending:
        path = pending.pop()
        library = read_library(path)
        for name in library.needed:
            if name in found or any(fnmatch(name, pattern) for pattern in _NEVER_CARRIED):
                continue
            folders = (*library.run_path, *runtime_dirs, *_system_folders(machine))
            found[name] = _locate(name, folders, library, path)
            pending.append(found[name])
    return found


def _locate(name: str, folders: Sequence[Path], reader: Library, reader_path: Path) -> Path:
    if "/" in name:
        raise ToolError(
            f"{reader_path} needs {name} by its path, which another machine will not have. "
            "Give that library a soname, or link it with -L and -l."
        )
    for path in (folder / name for folder in folders):
        with suppress(DamagedFileError):  # such as a linker script
            if path.is_file() and read_library(path).machine == reader.machine:
                return path
    raise ToolError(
        f"{reader_path} needs {name}, which is not in its run path, the toolkit or the system's "
        "folders. Install it, or put its folder on LD_LIBRARY_PATH."
    )


def _system_folders(machine: str) -> Iterator[Path]:
    lines = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    for settings in sorted(Path("/etc/ld.so.conf.d").glob("*.conf")):
        lines += [line for line in read_system_file(settings).splitlines() if line.startswith("/")]
    triplet = f"{machine}-linux-gnu"
    lines += [f"/usr/lib/{triplet}", f"/usr/{triplet}/lib", "/usr/lib64", "/usr/lib", "/lib"]
    return map(Path, filter(None, lines))
