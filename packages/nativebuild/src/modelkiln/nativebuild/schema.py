"""What `build.toml` may hold: the `kernels` schema, in any edition, and modelkiln's own tables."""

# ruff: noqa: RUF012 (pydantic copies a default list for each instance)

import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field

from modelkiln.contract.toml_document import NotSupportedError, Table, one_of, spelled, suggestion
from modelkiln.nativebuild.tiers import TIER_NAMES

NEWEST_EDITION = 6

# The back ends that can be built: build.toml's name for each, and ours.
BACKENDS = {"cpu": "cpu", "cuda": "cuda", "rocm": "rocm", "xpu": "oneapi"}
SKIPPED_BACKENDS = ("metal", "cann", "neuron", "tpu")
OTHER_FRAMEWORKS = ("torch", "torch-noarch", "mlx-noarch")

# What `link` may name, and CMake's term for it.
LINKS = {"threads": "Threads::Threads", "dl": "${CMAKE_DL_LIBS}", "m": "m"}
SYCL_CUTLASS = ("sycl_tla", "cutlass_sycl")
CUTLASS = re.compile(r"cutlass_(\d+)_(\d+)")

_ALL_BACKENDS = (*BACKENDS, *SKIPPED_BACKENDS)


def literal_text(text: str) -> str:
    """Refuse the few things that no quoting keeps literal in a CMake list."""
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} is empty or has a control character.")
    if ";" in text or "$<" in text or "$(" in text or text.count("[") != text.count("]"):
        raise ValueError(
            f"CMake would not read {text!r} as plain text. "
            "Leave out ';', '$<', '$(' and unpaired square brackets."
        )
    return text


def _baseline_flag(text: str) -> str:
    if text.startswith(("-march=", "-mcpu=")):
        raise ValueError(
            f"{text} would clash with the baseline, as this module loads before any tier. "
            "Move the code that needs it to a kernel."
        )
    return literal_text(text)


def _backend(name: str) -> str:
    if name not in _ALL_BACKENDS:
        hint = suggestion({"oneapi": "xpu", "sycl": "xpu", "hip": "rocm"}.get(name, name), BACKENDS)
        raise ValueError(f"{name!r} is not a back end. {hint}")
    return name


def _language(name: str) -> str:
    known = [f"cpp-{backend}" for backend in (*BACKENDS, "metal")]
    if name.startswith(("rust", "tirx")):
        raise NotSupportedError(f"{name} is not supported. Only {', '.join(known[:-1])} are.")
    if name not in known:
        raise ValueError(f"{name!r} is not a language. {suggestion(name, known)}")
    return name


def _layout(name: str) -> str:
    if name != "files":
        raise NotSupportedError(f"the layout {name!r} is not supported. Only 'files' is.")
    return name


def _edition(number: int) -> int:
    if number > NEWEST_EDITION:
        raise NotSupportedError(
            f"edition {number} is not supported; {NEWEST_EDITION} is the newest."
        )
    return number


_Text = Annotated[str, AfterValidator(literal_text)]
_Backend = Annotated[str, AfterValidator(_backend)]
_Links = list[Annotated[str, one_of(LINKS, "a library that can be linked")]]
_Identifier = Annotated[str, spelled(r"[A-Za-z_]\w*", "a C identifier")]
_Name = Annotated[str, spelled(r"\w[\w-]*", "letters, digits, dashes and underscores")]
_Version = Annotated[str, spelled(r"\d+(\.\d+){0,2}", 'a version, such as "12.8"')]
_Capability = Annotated[str, spelled(r"\d+\.\d[af]?(\+PTX)?", "such as 8.6, 9.0a or 12.0+PTX")]
_RocmTarget = Annotated[
    str, spelled(r"gfx[\w-]+(:(xnack|sramecc)[+-])*", "such as gfx1030 or gfx90a:xnack-")
]
_Extension = Annotated[str, spelled(r"\w+(\.\w+)*", 'an extension with no dot first, as "json"')]


class Hub(Table):
    repo_id: str | None = None
    branch: str | None = None


class KernelDependency(Table):
    """Another kernel, which `kernels` fetches when it loads this one."""

    repo_id: _Text
    version: int | None = Field(default=None, ge=0)
    revision: _Text | None = None


def _pinned(dependency: KernelDependency) -> KernelDependency:
    if (dependency.version is None) == (dependency.revision is None):
        raise ValueError(f"{dependency.repo_id} needs either a version or a revision.")
    return dependency


class Dependencies(Table):
    python_depends: list[_Text] = []
    kernel_depends: list[Annotated[KernelDependency, AfterValidator(_pinned)]] = []


class Cuda(Dependencies):
    minver: _Version | None = None
    maxver: _Version | None = None


class General(Dependencies):
    name: Annotated[
        str, spelled(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", "lower case words joined by dashes")
    ]
    backends: Annotated[list[_Backend], Field(min_length=1)] | None = None
    version: int | None = Field(default=None, ge=0)
    license: str | None = None
    edition: Annotated[int, Field(ge=1), AfterValidator(_edition)] | None = None
    upstream: str | None = None
    source: str | None = None
    build_layout: Annotated[str, AfterValidator(_layout)] = "files"
    hub: Hub | None = None
    cuda: Cuda = Cuda()
    xpu: Dependencies = Dependencies()
    neuron: Dependencies | None = None
    tpu: Dependencies | None = None
    # Of the edition that had no `backends` and no [general.cuda].
    universal: bool = False
    cuda_minver: _Version | None = None
    cuda_maxver: _Version | None = None


class Sources(Table):
    src: list[str] = Field(min_length=1)
    include: list[_Text] = []
    cxx_flags: list[_Text] = []


class Kernel(Sources):
    # The keys that only one back end has.
    owners: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("cuda_capabilities", "cuda_flags", "cuda_minver"), "cuda"),
        **dict.fromkeys(("rocm_archs", "hip_flags"), "rocm"),
        "sycl_flags": "xpu",
    }

    backend: _Backend | None = None
    language: Annotated[str, AfterValidator(_language)] | None = None  # edition 6's `backend`
    depends: list[str]
    cuda_capabilities: Annotated[list[_Capability], Field(min_length=1)] = []
    cuda_flags: list[_Text] = []
    cuda_minver: _Version | None = None
    rocm_archs: Annotated[list[_RocmTarget], Field(min_length=1)] = []
    hip_flags: list[_Text] = []
    sycl_flags: list[_Text] = []


class Binding(Sources):
    """The C++ that offers the kernels to Python, and the files of the package around it."""

    src: list[str] = []
    pyext: list[_Extension] = []


class Library(Table):
    """The library that one back end's kernels are linked into, once for each variant."""

    name: _Identifier | None = None
    folder: _Name = "variants"
    link: _Links = []


class Module(Sources):
    """A Python extension beside a plain C library, compiled for the baseline tier alone."""

    name: _Identifier
    cxx_flags: list[Annotated[str, AfterValidator(_baseline_flag)]] = []
    link: _Links = []


class Modelkiln(Table):
    cpu_tiers: list[Annotated[str, one_of(TIER_NAMES, "a CPU tier")]] = Field(
        default=list(TIER_NAMES), min_length=1
    )
    patches: list[str] = []
    library: Library = Library()
    pybind11: Module | None = None


class BuildToml(Table):
    general: General
    kernel: dict[_Name, Kernel] = {}
    tvm_ffi: Binding | None = None
    pybind11: Binding | None = None
    modelkiln: Modelkiln = Modelkiln()
    # Skipped beside a binding, and otherwise refused.
    torch: dict[str, Any] | None = None
    torch_noarch: dict[str, Any] | None = None
    mlx_noarch: dict[str, Any] | None = None
