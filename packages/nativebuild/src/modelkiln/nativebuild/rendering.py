"""The text of the generated project. The same project and id always give the same text."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import jinja2

from modelkiln.contract.variants import FORMAT_VERSION
from modelkiln.nativebuild.identity import build_id
from modelkiln.nativebuild.project import Project
from modelkiln.nativebuild.schema import BACKENDS, LINKS, Dependencies
from modelkiln.nativebuild.tiers import MACROS, TIERS

TEMPLATES = Path(__file__).parent / "templates"

_TIERS = ("tiers.cmake", "tier_check.cpp", "cpu_flags.cmake")
_GPU = ("gpu.cmake", "architectures.cmake", "devices.h")
# The files under cmake/ that each part of a project needs.
_HELPERS = {
    "cpu": ("cpu.cmake", *_TIERS, "probe.cpp", "cpu_features.h"),
    "cuda": (*_GPU, "cuda.cmake", "cuda_devices.cpp", "cuda_capability.cpp"),
    "rocm": (*_GPU, "rocm.cmake", "cuda_names.cmake", "rocm_devices.cpp"),
    "oneapi": (*_GPU, "oneapi.cmake", "oneapi_devices.cpp"),
    "package": ("package.cmake", "_ops.py"),
    "python": ("python.cmake",),
    "patches": ("patches.cmake",),
    "linking": ("linking.cmake",),
}
# The only names that `kernels` takes in metadata.json, with pip's requirement for each.
_KNOWN_DEPENDENCIES = {
    "einops": "einops",
    "helion": "helion",
    "tvm-ffi": "apache-tvm-ffi",
    "nvidia-cutlass-dsl": "nvidia-cutlass-dsl",
    "nvidia-cutlass-dsl_4_6": "nvidia-cutlass-dsl==4.6.*",
    "onednn": "onednn-devel",
}


def render(
    project: Project, *, cmake_only: bool, ops_id: str | None, derived_id: str | None = None
) -> dict[str, str]:
    """Each file's text, by its name relative to the project.

    `derived_id` is a default id that was worked out earlier, and is to be kept.
    """
    general = project.config.general
    own = {"cuda": general.cuda, "xpu": general.xpu}
    extras = {name: own.get(name, Dependencies()) for name in general.backends or ()}
    values = {
        "project": project,
        "general": general,
        "settings": project.config.modelkiln,
        "ops_id": derived_id or build_id(project, ops_id),
        "inputs_hash": project.content_id() if ops_id is None else None,
        "extras": {name: more.python_depends for name, more in extras.items()},
        "metadata": {BACKENDS[name]: _metadata(project, more) for name, more in extras.items()},
        "format_version": FORMAT_VERSION,
        "tiers": TIERS,
        "macros": MACROS,
        "links": LINKS,
    }
    optional = {
        "package": project.package,
        "python": project.package or project.module,
        "patches": project.patches,
        "linking": any(unit.link_flags for unit in project.units),
    }
    parts = [*project.backends, *(part for part, present in optional.items() if present)]
    helpers = {"backends.cmake", "modelkiln.cmake", *(x for part in parts for x in _HELPERS[part])}
    names = ["CMakeLists.txt", *(f"cmake/{name}" for name in sorted(helpers))]
    templates = environment()
    return {
        name: (TEMPLATES / name).read_text(encoding="utf-8")
        if (TEMPLATES / name).exists()
        else templates.get_template(f"{name}.jinja").render(values)
        for name in (*names, *(() if cmake_only else ("pyproject.toml",)))
    }


def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        quoted=_quoted, path=_path, options=_options, toml=_toml, requirements=_requirements
    )
    return templates


def _metadata(project: Project, extra: Dependencies) -> str:
    """The members of metadata.json that are known before the build."""
    general = project.config.general
    depends = [*general.python_depends, *extra.python_depends, project.binding]
    kernels = [*general.kernel_depends, *extra.kernel_depends]
    fields = {
        "name": general.name.replace("_", "-"),
        "version": general.version or 0,
        "license": general.license or "NOASSERTION",
        "upstream": general.upstream,
        "source": general.source,
        "python-depends": [name for name in dict.fromkeys(depends) if name in _KNOWN_DEPENDENCIES],
        "kernel-depends": [x.model_dump(by_alias=True, exclude_none=True) for x in kernels] or None,
    }
    return json.dumps({key: value for key, value in fields.items() if value is not None})[1:-1]


def _requirements(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(_KNOWN_DEPENDENCIES.get(name, name) for name in names))


def _quoted(text: str) -> str:
    """A CMake argument that means exactly `text`."""
    return '"' + re.sub(r'([\\"$@])', r"\\\1", text) + '"'


def _path(name: str) -> str:
    return '"${MODELKILN_SOURCE_DIR}/' + _quoted(name)[1:]


def _options(flags: Iterable[str]) -> str:
    """One group, as CMake would drop the second `-include` of `-include a -include b`."""
    text = " ".join(re.sub(r"""([\\"'\s])""", r"\\\1", flag) for flag in flags)
    return _quoted(text.replace(">", "$<ANGLE-R>"))  # it goes into a generator expression


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
