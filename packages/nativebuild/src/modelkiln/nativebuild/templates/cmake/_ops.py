"""Loads the best variant of the kernels that this machine can run, as `ops`.

`variant` is its name, and `passed_over` has a sentence for each better one. The environment
variable <PROJECT>_VARIANT names the one to load, and then no other is tried.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import json
import os
import re
import struct
import warnings
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).absolute().parent
_VARIANTS = _PACKAGE / "@MODELKILN_FOLDER@"
_SETTING = "@MODELKILN_LIBRARY@_VARIANT".upper()
# 64-bit ELF: the section table's offset, entry size and entries.
_ELF_HEADER = struct.Struct("<40xQ10x2H")

has_torch = importlib.util.find_spec("torch") is not None
has_jax = importlib.util.find_spec("jax") is not None


def torch_add_op_namespace_prefix(op_name: str) -> str:
    """A name for `torch.library` that no other build of these kernels has."""
    return f"{_namespace}::{op_name}"


class _OlderCpuError(OSError):
    """The one reason to pass a variant over that deserves no warning."""


def _whole(library: Path) -> str:
    """Its path. Loading a truncated library would kill the process with SIGBUS."""
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\xff")
    start, entry_size, entries = _ELF_HEADER.unpack(header)
    if library.stat().st_size < start + entry_size * entries:
        raise OSError(f"{library} is truncated")
    return str(library)


def _check_cpu(requires: list[str]) -> None:
    """Asks the probe, since a wider library could run an illegal instruction as it loads."""
    names = (ctypes.c_char_p * 256)()
    probe = ctypes.CDLL(_whole(_VARIANTS / "probe/libmodelkiln_probe.so"))
    count = probe.modelkiln_cpu_features(names, len(names))
    if missing := set(requires) - {name.decode() for name in names[:count] if name}:
        raise _OlderCpuError(f"this CPU lacks {', '.join(sorted(missing))}")


def _runs(backend: str, code: str, device: str) -> bool:
    if backend == "cuda":
        built, found = (tuple(map(int, re.findall(r"\d+", text))) for text in (code, device))
        portable = re.search(r"\d\+PTX", code) is not None
        later = built < found and "a" not in code and (portable or built[0] == found[0])
        return built == found or later
    if backend == "rocm":
        (processor, *needs), (name, *features) = code.split(":"), device.split(":")
        opposites = {need[:-1] + ("-" if need.endswith("+") else "+") for need in needs}
        return processor == name and opposites.isdisjoint(features)
    return device == "gpu"  # SYCL on a CPU is taken only when there is nothing else


def _check_devices(folder: Path, fields: dict[str, Any]) -> None:
    text = ctypes.create_string_buffer(1 << 16)
    count = ctypes.CDLL(_whole(folder / fields["device_probe"])).modelkiln_devices(text, len(text))
    report = text.value.decode(errors="replace").strip()
    if count <= 0:
        raise OSError(f"it finds no device ({report})")
    devices = [line.partition("\t")[0] for line in report.splitlines()]
    codes = fields["architectures"]
    if codes and not any(_runs(fields["backend"], code, one) for code in codes for one in devices):
        raise OSError(f"it is built for {', '.join(codes)}, and finds only {', '.join(devices)}")


def _open(library: Path, binding: str) -> Any:
    path = _whole(library)
    if binding == "tvm-ffi":
        return importlib.import_module("tvm_ffi").load_module(path)
    # The last part of the name must be the library's own, and the whole differ for each variant.
    name = f"{__name__}.{library.parent.name}.{library.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _candidates() -> list[tuple[Path, dict[str, Any]]]:
    """Best first."""
    built = []
    for path in sorted(_VARIANTS.glob("*/variant.json")):
        try:
            fields = json.loads(path.read_bytes())
            built.append((-fields["priority"], path.parent, fields))
        except (OSError, ValueError, LookupError, TypeError) as error:
            warnings.warn(f"{path} is damaged ({error!r}), and is passed over.", stacklevel=2)
    if not built:
        raise ImportError(f"No variant is built in {_VARIANTS}. Build or install it again.")
    wanted = os.environ.get(_SETTING)
    # `cuda` stands for `cuda_v13`, but `cpu` is one tier.
    chosen = [
        (folder, fields)
        for _, folder, fields in sorted(built)
        if not wanted or wanted == folder.name or wanted == fields["backend"] != "cpu"
    ]
    if not chosen:
        names = ", ".join(folder.name for _, folder, _ in built)
        raise ImportError(f"{_SETTING} is {wanted!r}, but {_VARIANTS} has only {names}.")
    return chosen


def _load() -> tuple[Any, Path, list[str]]:
    candidates, reasons, surprises = _candidates(), [], []
    for folder, fields in candidates:
        library = folder / fields["library"]
        if fields["binding"] == "tvm-ffi":
            importlib.import_module("tvm_ffi")  # its absence is no variant's fault
        try:
            if fields["requires"]:
                _check_cpu(fields["requires"])
            # With nothing to fall back on, the package imports, and a call reports what is wrong.
            if "device_probe" in fields and len(candidates) > 1:
                _check_devices(folder, fields)
            loaded = _open(library, fields["binding"])
        except (OSError, ImportError, RuntimeError) as error:  # the last is tvm-ffi's
            reasons.append(f"{folder.name} cannot be used: {str(error).strip().rstrip('.')}.")
            if not isinstance(error, _OlderCpuError):
                surprises.append(reasons[-1])
            continue
        for reason in surprises:
            warnings.warn(f"{reason} Using {folder.name}.", RuntimeWarning, stacklevel=2)
        return loaded, library, reasons
    raise ImportError(" ".join(reasons))


ops, _library, passed_over = _load()
variant = _library.parent.name
_namespace = _library.stem
