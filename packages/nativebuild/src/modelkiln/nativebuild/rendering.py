"""The text of the generated project. The same project always gives the same text."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import jinja2

from modelkiln.contract.errors import InputError
from modelkiln.contract.variants import FORMAT_VERSION
from modelkiln.nativebuild.project import Project
from modelkiln.nativebuild.schema import LINKS
from modelkiln.nativebuild.tiers import BASELINE, MACROS, TIERS

_TEMPLATES = Path(__file__).parent / "templates"


def render(project: Project, *, cmake_only: bool, ops_id: str | None) -> dict[str, str]:
    """Each file's text, by its name relative to the project."""
    if ops_id is not None and not re.fullmatch(r"\w[\w.-]{0,63}", ops_id, re.ASCII):
        raise InputError(
            f"The id {ops_id!r} should be 1 to 64 letters, digits, underscores, dots and dashes."
        )
    settings = project.config.modelkiln
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(quoted=_quoted, path=_path, options=_options, toml=_toml)
    values = {
        "project": project,
        "general": project.config.general,
        "settings": settings,
        "library_name": settings.library.name or project.python_name,
        "ops_id": ops_id or project.content_id(),
        "format_version": FORMAT_VERSION,
        "tiers": TIERS,
        "baseline": BASELINE,
        "macros": MACROS,
        "links": LINKS,
    }
    files = {}
    for template in environment.list_templates():
        name = template.removesuffix(".jinja")
        if name == template:
            files[name] = (_TEMPLATES / name).read_text(encoding="utf-8")
        elif not (cmake_only and name == "pyproject.toml"):
            files[name] = environment.get_template(template).render(values)
    return files


def _quoted(text: str) -> str:
    """A CMake argument that means exactly `text`."""
    return '"' + re.sub(r'([\\"$@])', r"\\\1", text) + '"'


def _path(name: str) -> str:
    return '"${MODELKILN_SOURCE_DIR}/' + _quoted(name)[1:]


def _options(flags: Iterable[str]) -> str:
    """One group, as CMake would drop the second `-include` of `-include a -include b`."""
    return _quoted("SHELL:" + " ".join(re.sub(r"""([\\"'\s])""", r"\\\1", flag) for flag in flags))


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
