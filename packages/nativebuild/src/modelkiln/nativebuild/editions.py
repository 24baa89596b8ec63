"""From a `build.toml` of any edition to one form, with the rules that span several keys.

In that form `general.backends` and each kernel's `backend` are set, CUDA's bounds are in
`general.cuda`, and what cannot be built has been skipped aloud.
"""

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.contract.toml_document import Document, Keys
from modelkiln.nativebuild.schema import (
    BACKENDS,
    CUTLASS,
    OTHER_FRAMEWORKS,
    SKIPPED_BACKENDS,
    SYCL_CUTLASS,
    BuildToml,
    Cuda,
    Dependencies,
    General,
    Kernel,
)

_FIRST_STRICT_EDITION = 5
_BUILDABLE = f"Only {', '.join(BACKENDS)} can be built."


def read(document: Document) -> BuildToml:
    _check_frameworks(document)
    config = document.parse(BuildToml)
    general = config.general
    if general.universal:
        raise UnsupportedError(
            f"{document.place(('general', 'universal'))} is not supported: such a kernel is pure "
            "Python, and has nothing to compile."
        )
    if (general.edition or 0) >= _FIRST_STRICT_EDITION:
        for key in ("version", "license", "backends"):
            if getattr(general, key) is None:
                raise InputError(
                    f"{document.place(('general',))} lacks {key!r}, which edition "
                    f"{general.edition} requires."
                )
    kernels = {name: _kernel(document, name, kernel) for name, kernel in config.kernel.items()}
    backends = _backends(document, general, kernels)
    _check_kernel_depends(document, config)
    if len(backends) > 1 and "xpu" in backends and (lacking := _sycl_cutlass(kernels)):
        progress.warn(f"Skipping the xpu back end of {document.path}: {lacking} is not supported.")
        backends.remove("xpu")
        kernels = {name: kernel for name, kernel in kernels.items() if kernel.backend != "xpu"}
    for name, kernel in list(kernels.items()):
        if kernel.backend in backends:
            _check_depends(document, name, kernel)
            continue
        why = "supported" if kernel.backend in SKIPPED_BACKENDS else "among general.backends"
        _skip(document, ("kernel", name), f"the {kernel.backend} back end is not {why}")
        del kernels[name]
    general = general.model_copy(update={"backends": backends, "cuda": _cuda(document, general)})
    return config.model_copy(update={"general": general, "kernel": kernels})


def _check_frameworks(document: Document) -> None:
    """Comes first, as the rest of a torch project may be of an edition that has no tvm-ffi."""
    values = document.values()
    bindings = [key for key in ("tvm-ffi", "pybind11") if key in values]
    if len(bindings) > 1:
        raise InputError(f"{document.place(('pybind11',))}: give this or [tvm-ffi], not both.")
    for key in filter(values.__contains__, OTHER_FRAMEWORKS):
        if not bindings:
            raise UnsupportedError(
                f"{document.place((key,))} is not supported. Bind the kernels with a [tvm-ffi] "
                "table, whose functions take torch's tensors too, or with [pybind11]."
            )
        _skip(document, (key,), f"only the {bindings[0]} binding is built")


def _kernel(document: Document, name: str, kernel: Kernel) -> Kernel:
    table = ("kernel", name)
    backend = kernel.language.removeprefix("cpp-") if kernel.language else kernel.backend
    if backend is None:
        raise InputError(f"{document.place(table)} lacks 'backend' (from edition 6, 'language').")
    if kernel.backend not in (None, backend):
        raise InputError(
            f"{document.place((*table, 'language'))} contradicts backend = {kernel.backend!r}. "
            "Keep one of them."
        )
    for field, owner in Kernel.owners.items():
        if field in kernel.model_fields_set and owner != backend:
            raise InputError(
                f"{document.place((*table, field.replace('_', '-')))} is for {owner} kernels, "
                f"and this one is for {backend}. Remove it."
            )
    return kernel.model_copy(update={"backend": backend})


def _backends(document: Document, general: General, kernels: dict[str, Kernel]) -> list[str]:
    listed = general.backends or [str(kernel.backend) for kernel in kernels.values()]
    keys = ("general", "backends") if general.backends else ("kernel",)
    if not listed:
        raise InputError(f"{document.place(('general',))} lacks 'backends', and no kernel has one.")
    if not (built := [name for name in BACKENDS if name in listed]):
        raise UnsupportedError(
            f"{document.place(keys)}: the {listed[0]} back end is not supported. {_BUILDABLE}"
        )
    for name in SKIPPED_BACKENDS:
        if name in listed or getattr(general, name, None):
            progress.warn(f"Skipping the {name} back end of {document.path}. {_BUILDABLE}")
    return built


def _sycl_cutlass(kernels: dict[str, Kernel]) -> str | None:
    depends = (name for one in kernels.values() if one.backend == "xpu" for name in one.depends)
    return next((name for name in depends if name in SYCL_CUTLASS), None)


def _check_kernel_depends(document: Document, config: BuildToml) -> None:
    general = config.general
    tables: dict[Keys, Dependencies] = {(): general, ("cuda",): general.cuda, ("xpu",): general.xpu}
    for keys, table in tables.items():
        if table.kernel_depends and not config.tvm_ffi:
            raise UnsupportedError(
                f"{document.place(('general', *keys, 'kernel-depends'))} is not supported without "
                "[tvm-ffi]: `kernels` fetches those, and it loads no other kind of project."
            )


def _check_depends(document: Document, name: str, kernel: Kernel) -> None:
    keys = ("kernel", name, "depends")
    for dependency in kernel.depends:
        if dependency == "torch":  # listed out of habit by projects that include none of it
            _skip(document, keys, "torch is neither included nor linked")
        elif not (CUTLASS.fullmatch(dependency) and kernel.backend == "cuda"):
            raise UnsupportedError(
                f"{document.place(keys)}: {dependency} is not supported; only cutlass_<major>_"
                "<minor> is, for cuda. Put its headers in the project, and list them in include."
            )


def _cuda(document: Document, general: General) -> Cuda:
    old = {"minver": general.cuda_minver, "maxver": general.cuda_maxver}
    for key, value in old.items():
        if value and getattr(general.cuda, key):
            raise InputError(
                f"{document.place(('general', f'cuda-{key}'))} repeats general.cuda.{key}. "
                "Keep one of them."
            )
    cuda = general.cuda.model_copy(update={key: value for key, value in old.items() if value})
    if cuda.minver and cuda.maxver:
        least, most = ([int(n) for n in text.split(".")] for text in (cuda.minver, cuda.maxver))
        if least[: len(most)] > most:
            raise InputError(
                f"{document.place(('general', 'cuda', 'minver'))}: CUDA's minver {cuda.minver} "
                f"is above its maxver {cuda.maxver}."
            )
    return cuda


def _skip(document: Document, keys: Keys, reason: str) -> None:
    progress.warn(f"Skipping {document.place(keys)}: {reason}.")
