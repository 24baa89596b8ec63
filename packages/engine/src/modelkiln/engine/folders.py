"""Writing an engine's folder, which a base model and its EAGLE draft share."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.contract import progress
from modelkiln.contract.errors import DamagedFileError, InputError
from modelkiln.contract.manifest import MANIFEST, Manifest
from modelkiln.contract.output import link_or_copy, staged_folder
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.engine.configs import CONFIG
from modelkiln.engine.footprint import Needs
from modelkiln.engine.limits import Limits
from modelkiln.engine.plan import DRAFT_FOLDER, PLAN, WEIGHTS, Plan
from modelkiln.engine.request import Request

BASE, DRAFT = "eagle_base", "eagle_draft"  # in a manifest's options: true, and the draft's options

_REPEATED = (*(limit.name for limit in fields(Limits)), BASE, DRAFT, "profiling_detailed")


class Role(NamedTuple):
    plan: Plan
    needs: Needs


@dataclass
class Staged:
    """A folder being written, and what its manifest is to say."""

    path: Path
    source: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # what the folder's config.json may lack

    def copy(self, files: Mapping[str, Path]) -> None:
        for name, path in files.items():
            if path.is_file():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self.path / name)


@contextmanager
def engine_folder(request: Request) -> Iterator[Staged]:
    """A draft is staged in its own subfolder. The other role's files are kept."""
    with staged_folder(request.engine_dir, "engine") as folder:
        earlier = _earlier(request.engine_dir)
        if request.eagle_draft:
            if earlier and "backend" in earlier.options and not earlier.options.get(BASE):
                raise InputError(
                    f"The engine in {request.engine_dir} was built without eagle_base, so it "
                    "cannot take a draft. Build it again with --eagle-base."
                )
            draft = Staged(folder / DRAFT_FOLDER)
            draft.path.mkdir()
            yield draft
            whole = Staged(folder)
            if earlier := _earlier(request.engine_dir):
                _keep(request.engine_dir, earlier, folder, of_draft=False)
                whole = Staged(folder, dict(earlier.source), dict(earlier.options))
            whole.options[DRAFT] = draft.options | {"source": draft.source}
        else:
            whole = Staged(folder)
            yield whole
            if (earlier := _earlier(request.engine_dir)) and DRAFT in earlier.options:
                if request.eagle_base:
                    _keep(request.engine_dir, earlier, folder, of_draft=True)
                    whole.options[DRAFT] = earlier.options[DRAFT]
                else:
                    progress.warn("Without --eagle-base, the new engine leaves the old draft out.")
        if whole.options.get(BASE) and DRAFT in whole.options:
            from modelkiln.engine.eagle.pairing import check_pair

            check_pair(folder, whole.options[DRAFT])
        _repeat_limits(whole)
        Manifest.write(folder, "engine", source=whole.source, options=whole.options)


def read_role(folder: Path, manifest: Manifest, draft: bool) -> Role | None:
    """The base, or the draft, if the engine has it."""
    name = f"{DRAFT_FOLDER}/{PLAN}" if draft else PLAN
    if name not in manifest.files:
        return None
    manifest.check_content(folder, name)
    plan, options = Plan.read(folder / name), manifest.options
    if not draft and "needs" in options:
        sizes = options["needs"].values()
        with suppress(TypeError):
            if all(type(size) is int and 0 <= size < 2**63 for size in sizes):
                return Role(plan, Needs(**options["needs"]))
        raise DamagedFileError(f"{folder / MANIFEST} has damaged needs. Build the engine again.")
    held = (f"{DRAFT_FOLDER}/",) if draft else (WEIGHTS, "vision/")
    weights = sum(file.size for name, file in manifest.files.items() if name.startswith(held))
    return Role(plan, Needs.of(plan, weights, eagle_base=not draft and BASE in options))


def other_role(request: Request) -> Role | None:
    """The one that is already in the folder, and will stay beside the one being built."""
    earlier = _earlier(request.engine_dir) if request.eagle_base or request.eagle_draft else None
    return read_role(request.engine_dir, earlier, draft=request.eagle_base) if earlier else None


def refuse_draft_alone(folder: Path, manifest: Manifest) -> None:
    if DRAFT in manifest.options and "backend" not in manifest.options:
        raise InputError(
            f"{folder} holds an EAGLE draft, but not yet its base model. Build that into the same "
            "folder with --eagle-base."
        )


def _earlier(folder: Path) -> Manifest | None:
    return Manifest.read(folder, "engine") if (folder / MANIFEST).is_file() else None


def _keep(old: Path, manifest: Manifest, new: Path, of_draft: bool) -> None:
    for name in manifest.files:
        if name.startswith(f"{DRAFT_FOLDER}/") == of_draft:
            manifest.check_content(old, name)  # or the new manifest would vouch for the damage
            link_or_copy(old / name, new / name)


def _repeat_limits(staged: Staged) -> None:
    """Where tools written for TensorRT-Edge-LLM look for them."""
    options, path = staged.options, staged.path / CONFIG
    settings = options.get(DRAFT, {}) | options
    repeated = {name: settings[name] for name in _REPEATED if name in settings}
    if not repeated:
        return
    repeated |= {role: role in options for role in (BASE, DRAFT)}
    if DRAFT in options and "max_draft_tree_size" in options[DRAFT]:
        repeated["max_draft_tree_size"] = options[DRAFT]["max_draft_tree_size"]
    config = staged.config | (read_json(path) if path.exists() else {})
    write_json(path, config | {"builder_config": repeated})
