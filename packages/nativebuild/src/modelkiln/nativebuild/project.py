"""A project: its checked `build.toml`, with the source patterns expanded to files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln.contract.errors import InputError
from modelkiln.contract.manifest import hash_file, hash_json
from modelkiln.contract.toml_document import Document, Keys
from modelkiln.nativebuild import editions
from modelkiln.nativebuild.flags import split_flags
from modelkiln.nativebuild.layout import BUILD_TOML, project_root
from modelkiln.nativebuild.paths import existing_folder, expand_all, matching
from modelkiln.nativebuild.schema import BACKENDS, CUTLASS, BuildToml, Kernel, Sources

_CXX = (".cpp", ".cc", ".cxx")
_COMPILED = {"cpu": _CXX, "cuda": (".cu", *_CXX), "rocm": (".hip", ".cu", *_CXX), "oneapi": _CXX}
# Whatever else `src` lists is taken for a header.
_SOURCES = (*_COMPILED["rocm"], ".c", ".C", ".c++", ".m", ".mm", ".metal", ".rs", ".s", ".S")
_GENERATED_MODULE = "_ops.py"


@dataclass(frozen=True)
class Unit:
    """Sources that share their flags. Paths are relative to the project."""

    files: tuple[str, ...]
    include: tuple[str, ...]
    flags: tuple[str, ...]
    backend: str = "cpu"
    device_flags: tuple[str, ...] = ()  # for nvcc, the HIP compiler or SYCL
    link_flags: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    cuda_minver: str | None = None
    cutlass: str | None = None  # the version that it depends on

    @property
    def compiled(self) -> list[str]:
        return [name for name in self.files if name.endswith(_SOURCES)]


@dataclass(frozen=True)
class Package:
    """The Python package around a binding."""

    sources: Unit
    folder: str
    extensions: tuple[str, ...]  # of the files to ship
    files: tuple[str, ...]


@dataclass(frozen=True)
class Project:
    root: Path
    config: BuildToml
    kernels: dict[str, Unit]
    module: Unit | None
    package: Package | None = None
    patches: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: Path) -> "Project":
        """`path` is the project's folder, or its `build.toml`."""
        root = project_root(path)
        document = Document.read(root / BUILD_TOML)
        config = editions.read(document)
        kernels = _without_repeats(
            {name: _kernel(document, name, one) for name, one in sorted(config.kernel.items())}
        )
        extra = config.modelkiln.pybind11
        module = _unit(document, ("modelkiln", "pybind11"), extra) if extra else None
        with _blaming(document, ("modelkiln", "patches")):
            patches = expand_all(root, config.modelkiln.patches)
        project = cls(root, config, kernels, module, patches=patches)
        project = replace(project, package=_package(document, project))
        for name in config.general.backends or ():
            bound = project.package and project.package.sources.compiled
            if not (bound or project.kernels_of(BACKENDS[name])):
                raise InputError(
                    f"{document.place(('general', 'backends'))}: there is no kernel for {name}. "
                    f'Add a [kernel.<name>] table with backend = "{name}".'
                )
        return project

    @property
    def python_name(self) -> str:
        return self.config.general.name.replace("-", "_")

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(BACKENDS[name] for name in self.config.general.backends or ())

    @property
    def binding(self) -> str:
        return "tvm-ffi" if self.config.tvm_ffi else "pybind11" if self.config.pybind11 else "c"

    @property
    def units(self) -> list[Unit]:
        others = (self.module, self.package.sources if self.package else None)
        return [*self.kernels.values(), *filter(None, others)]

    def kernels_of(self, backend: str) -> dict[str, Unit]:
        return {name: unit for name, unit in self.kernels.items() if unit.backend == backend}

    def input_files(self) -> list[str]:
        """Every file that `build.toml` names or ships."""
        names = {*self.patches, *(name for unit in self.units for name in unit.files)}
        return sorted(names.union(self.package.files if self.package else ()))

    def content_id(self) -> str:
        """A hash of the settings and of the input files."""
        files = {name: hash_file(self.root / name) for name in self.input_files()}
        return hash_json([self.config.model_dump(mode="json"), files])[:12]


@contextmanager
def _blaming(document: Document, keys: Keys) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{document.place(keys)}: {error}") from error


def _kernel(document: Document, name: str, kernel: Kernel) -> Unit:
    versions = (".".join(m.groups()) for m in map(CUTLASS.fullmatch, kernel.depends) if m)
    unit = _unit(document, ("kernel", name), kernel, BACKENDS[str(kernel.backend)])
    flags, link = split_flags((*kernel.cuda_flags, *kernel.hip_flags, *kernel.sycl_flags))
    return replace(
        unit,
        device_flags=flags,
        link_flags=(*unit.link_flags, *link),
        architectures=tuple(dict.fromkeys((*kernel.cuda_capabilities, *kernel.rocm_archs))),
        cuda_minver=kernel.cuda_minver,
        cutlass=next(versions, None),
    )


def _without_repeats(kernels: dict[str, Unit]) -> dict[str, Unit]:
    """Kernels may share a source. Compiled twice in the same way, its symbols would clash."""
    taken: dict[Unit, set[str]] = {}
    result = {}
    for name, unit in kernels.items():
        earlier = taken.setdefault(replace(unit, files=()), set())
        own = replace(unit, files=tuple(file for file in unit.files if file not in earlier))
        if own.compiled:
            result[name] = own
        earlier.update(unit.compiled)
    return result


def _package(document: Document, project: Project) -> Package | None:
    config, root, table = project.config, project.root, project.binding
    binding, settings = config.tvm_ffi or config.pybind11, config.modelkiln
    if binding is None:
        return None
    if settings.pybind11 or settings.library.name:
        keys = ("pybind11",) if settings.pybind11 else ("library", "name")
        raise InputError(
            f"{document.place(('modelkiln', *keys))} is for a plain C library, and this project "
            f"has [{table}]. Remove one of them."
        )
    folder = f"{table}-ext/{project.python_name}"
    extensions = tuple(dict.fromkeys(("py", "pyi", *binding.pyext)))
    found = matching(root, f"{folder}/**/*")
    files = [name for name in found if name.endswith(tuple(f".{end}" for end in extensions))]
    with _blaming(document, (table,)):
        if f"{folder}/__init__.py" not in files:
            raise ValueError(
                f"there is no {root / folder}/__init__.py. Write one, with `from ._ops import ops`."
            )
        for name in files:
            first = name.removeprefix(f"{folder}/").partition("/")[0]
            if first in ("metadata.json", settings.library.folder):
                raise ValueError(f"the build writes a {first} of its own. Rename {name}.")
    shipped = tuple(name for name in files if name != f"{folder}/{_GENERATED_MODULE}")
    return Package(_unit(document, (table,), binding), folder, extensions, shipped)


def _unit(document: Document, table: Keys, sources: Sources, backend: str = "cpu") -> Unit:
    root, kinds = document.path.parent, _COMPILED[backend]
    with _blaming(document, (*table, "include")):
        folders = tuple(existing_folder(root, entry) for entry in sources.include)
    with _blaming(document, (*table, "src")):
        flags, link = split_flags(sources.cxx_flags)
        unit = Unit(expand_all(root, sources.src), folders, flags, backend, link_flags=link)
        if foreign := [name for name in unit.compiled if not name.endswith(kinds)]:
            raise ValueError(f"{foreign[0]} cannot be compiled here; {', '.join(kinds)} files can.")
        if sources.src and not unit.compiled:
            raise ValueError(f"there is nothing to compile. Add a {' or '.join(kinds)} file.")
    return unit
