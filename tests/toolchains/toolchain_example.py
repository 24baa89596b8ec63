"""What the example is built for, and reading a library's device code without its toolkit."""

import shutil
import struct
from pathlib import Path

from elftools.elf.elffile import ELFFile

from modelkiln.nativebuild.inventory import built_variants

EXAMPLE = Path(__file__).parents[2] / "examples/kernels"
CUDA_ARCHITECTURES = ["7.5", "86-real", "9.0+PTX"]
AMD_TARGETS = ["gfx90a:xnack+", "gfx90a:xnack-", "gfx1030"]

_FATBIN = struct.Struct("<IHHQ")  # magic, version, header size, size of the entries
_FATBIN_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, header size, size of the code, architecture
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_EM_AMDGPU = 224


def copy_example(folder):
    ignored = shutil.ignore_patterns("build", "dist")
    return shutil.copytree(EXAMPLE, folder / "kernels", ignore=ignored)


def variant_of(project, backend):
    """The best built variant of the back end, and its library."""
    variant = next(one for one in built_variants(project) if one.backend == backend)
    return variant, variant.folder / variant.fields["library"]


def section(library, name):
    with library.open("rb") as file:
        return ELFFile(file).get_section_by_name(name).data()


def cuda_code(library):
    """Such as sm_86 for machine code, and compute_90 for PTX."""
    data, start, found = section(library, ".nv_fatbin"), 0, set()
    while (start := data.find(struct.pack("<I", 0xBA55ED50), start)) >= 0:
        _, _, header, size = _FATBIN.unpack_from(data, start)
        start += header
        end = start + size
        while start < end:
            kind, header, size, architecture = _FATBIN_ENTRY.unpack_from(data, start)
            found.add(f"{ {1: 'compute', 2: 'sm'}[kind] }_{architecture}")
            start += header + size
    return found


def amd_code(library):
    """The targets of the bundle's entries that are really code for an AMD GPU."""
    data, found = section(library, ".hip_fatbin"), set()
    assert data.startswith(_BUNDLE)
    (count,), at = struct.unpack_from("<Q", data, len(_BUNDLE)), len(_BUNDLE) + 8
    for _ in range(count):
        offset, size, length = struct.unpack_from("<3Q", data, at)
        name, at = data[at + 24 : at + 24 + length].decode(), at + 24 + length
        if size and struct.unpack_from("<4s14xH", data, offset) == (b"\x7fELF", _EM_AMDGPU):
            found.add(name.partition("amdhsa-")[2].lstrip("-"))
    return found
