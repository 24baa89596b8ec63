"""A project: its checked `build.toml`, with the source patterns expanded to files."""

import glob
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from modelkiln.contract.errors import InputError
from modelkiln.contract.manifest import hash_file, hash_json
from modelkiln.contract.textfiles import read_text
from modelkiln.nativebuild.document import Document, Keys
from modelkiln.nativebuild.schema import BuildToml, Sources, literal_text

BUILD_TOML = "build.toml"
BUILD_FOLDER = "build"

_COMPILED = (".cpp", ".cc", ".cxx")
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".inc", ".inl")


@dataclass(frozen=True)
class Unit:
    """Sources that share their flags. Paths are relative to the project."""

    files: tuple[str, ...]
    include: tuple[str, ...]
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Project:
    root: Path
    config: BuildToml
    kernels: dict[str, Unit]
    module: Unit | None

    @classmethod
    def load(cls, path: Path) -> "Project":
        """`path` is the project's folder, or its `build.toml`."""
        file = path if path.name == BUILD_TOML and path.is_file() else path / BUILD_TOML
        if not file.is_file():
            raise InputError(f"There is no {file}. Name the folder that holds {BUILD_TOML}.")
        document = Document(file, read_text(file))
        config = document.parse()
        kernels = {
            name: _unit(document, ("kernel", name), kernel)
            for name, kernel in sorted(config.kernel.items())
        }
        binding = config.modelkiln.pybind11
        module = _unit(document, ("modelkiln", "pybind11"), binding) if binding else None
        return cls(file.parent, config, kernels, module)

    @property
    def python_name(self) -> str:
        return self.config.general.name.replace("-", "_")

    def content_id(self) -> str:
        """A hash of the settings and of the files that `src` lists."""
        units = [*self.kernels.values(), *([self.module] if self.module else [])]
        files = {name: hash_file(self.root / name) for unit in units for name in unit.files}
        return hash_json([self.config.model_dump(), files])[:12]


def _unit(document: Document, table: Keys, sources: Sources) -> Unit:
    root, key = document.path.parent, "src"
    try:
        files = dict.fromkeys(name for entry in sources.src for name in _expand(root, entry))
        if not any(name.endswith(_COMPILED) for name in files):
            raise ValueError(f"there is nothing to compile. Add a {' or '.join(_COMPILED)} file.")
        key = "include"
        folders = tuple(_folder(root, entry) for entry in sources.include)
    except ValueError as error:
        raise InputError(f"{document.place((*table, key))}: {error}") from error
    return Unit(tuple(files), folders, tuple(sources.cxx_flags))


def _expand(root: Path, entry: str) -> list[str]:
    """The file of that name if there is one, and otherwise what it matches as a pattern."""
    pattern = _inside(entry)
    if (root / pattern).is_file():
        names = [pattern]
    else:
        matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden)
        names = sorted(
            name
            for name in matches
            if (root / name).is_file() and not name.startswith((f"{BUILD_FOLDER}/", "cmake/"))
        )
    if not names:
        raise ValueError(f"{entry!r} matches no file in {root}.")
    for name in names:
        if not literal_text(name).endswith(_COMPILED + _HEADERS):
            raise ValueError(
                f"{name} is not a C++ source ({', '.join(_COMPILED)}) "
                f"or header ({', '.join(_HEADERS)})."
            )
    return names


def _folder(root: Path, entry: str) -> str:
    name = _inside(entry)
    if not (root / name).is_dir():
        raise ValueError(f"{entry!r} is not a folder in {root}.")
    return name


def _inside(entry: str) -> str:
    path = PurePosixPath(entry)
    if "\\" in entry:
        raise ValueError(f"{entry!r} has a backslash. Separate folders with '/'.")
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(
            f"{entry!r} is absolute or has '..', so a copy of the project would not build. "
            "Give a path inside the project."
        )
    return path.as_posix()
