"""The files of a new project."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, OutputError
from modelkiln.contract.output import staged_file
from modelkiln.contract.toml_document import suggestion
from modelkiln.nativebuild.rendering import environment
from modelkiln.nativebuild.schema import BACKENDS

_BINDINGS = ("tvm-ffi", "pybind11", "c")
_KERNELS = {
    "cpu": "scale_cpu.cpp",
    "cuda": "scale_gpu.cu",
    "rocm": "scale_gpu.cu",
    "xpu": "scale_sycl.cpp",
}


def write(root: Path, name: str | None, backends: Sequence[str], binding: str) -> list[Path]:
    """Either all the files are written, or none is."""
    given = name if name is not None else re.sub(r"[\s_.]+", "-", root.resolve().name.lower())
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", given):
        raise InputError(
            f"The name {given!r} should be lower case words joined by dashes. Give one with --name."
        )
    if binding not in _BINDINGS:
        raise InputError(f"{binding!r} is not a binding. {suggestion(binding, _BINDINGS)}")
    wanted = ["xpu" if backend == "oneapi" else backend for backend in backends]
    for backend in wanted or [""]:
        if backend not in BACKENDS:
            raise InputError(
                f"{backend!r} is not a back end that can be built. {suggestion(backend, BACKENDS)}"
            )
    kernels = {backend: file for backend, file in _KERNELS.items() if backend in wanted}
    files = {root / path: text for path, text in _render(given, kernels, binding).items()}
    if os.path.lexists(ignore := root / ".gitignore"):
        del files[ignore]
        progress.note(f"Keeping {ignore}. Add /build/ and /dist/ to it.")
    for path in files:
        blocking = (one for one in path.parents if os.path.lexists(one) and not one.is_dir())
        if taken := path if os.path.lexists(path) else next(blocking, None):
            raise OutputError(f"{taken} exists already. Move it away, or start in another folder.")
    for path, text in files.items():
        with staged_file(path) as staged:
            staged.write_text(text, encoding="utf-8")
    return list(files)


def _render(name: str, kernels: dict[str, str], binding: str) -> dict[str, str]:
    python_name = name.replace("-", "_")
    sources = {"build.toml": "build.toml", ".gitignore": "gitignore"}
    sources |= {f"csrc/{file}": file for file in ("scale.h", *kernels.values())}
    if binding != "c":
        sources[f"{binding}-ext/binding.cpp"] = f"{binding}.cpp"
        sources[f"{binding}-ext/{python_name}/__init__.py"] = "package.py"
    templates = environment()
    return {
        path: templates.get_template(f"starter/{source}.jinja").render(
            name=name, kernels=kernels, binding=binding
        )
        for path, source in sources.items()
    }
