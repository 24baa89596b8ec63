"""`pack`: every built variant of a project as payloads, in a folder for each machine."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.contract import InputError, progress
from modelkiln.contract.cpu import cpu_budget
from modelkiln.contract.manifest import MANIFEST, Manifest
from modelkiln.contract.output import link_or_copy, staged_folder
from modelkiln.contract.payloads import installed_folder
from modelkiln.contract.variants import PROBE

if TYPE_CHECKING:
    from modelkiln.nativebuild.inventory import BuiltVariant

_CHECKSUMS = "SHA256SUMS"


def pack(
    project: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    variants: Sequence[str] = (),
    install: bool = False,
    jobs: int | None = None,
) -> list[Path]:
    """Pack what `build` made into `output/linux-<machine>/`, and return those folders.

    `output` is by default the project's `dist`, and `variants` all that are built. `install` also
    puts this machine's payloads in the cache, where an installed engine looks for runners.
    """
    from modelkiln.nativebuild.inventory import built_variants
    from modelkiln.nativebuild.layout import DIST_FOLDER, project_lock
    from modelkiln.nativebuild.project import Project
    from modelkiln.nativebuild.publishing import stale_variants

    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise InputError(f"jobs must be a whole number from 1, not {jobs!r}.")
    variants = [variants] if isinstance(variants, str) else variants
    loaded = Project.load(Path(project))
    name, here = loaded.config.general.name, os.uname().machine
    _chosen(built_variants(loaded.root), variants, loaded.root)  # before the lock makes a folder
    dist = loaded.root / DIST_FOLDER if output is None else Path(output)
    folders = {}
    with project_lock(loaded.root), ThreadPoolExecutor(jobs or cpu_budget()) as pool:
        chosen = _chosen(built_variants(loaded.root), variants, loaded.root)
        for folder in sorted({one.folder for one in chosen} & set(stale_variants(loaded.root))):
            progress.warn(f"{folder} was built from older sources, and is packed as it is.")
        machines = sorted({variant.machine for variant in chosen})
        if install and here not in machines:
            raise InputError(
                f"Nothing is built for this machine ({here}), so none can be installed."
            )
        for machine in machines:
            folders[machine] = dist / f"linux-{machine}"
            _write(folders[machine], name, [one for one in chosen if one.machine == machine], pool)
        if install:
            _install(folders[here], installed_folder(name))
    return list(folders.values())


def _chosen(built: list["BuiltVariant"], names: Sequence[str], root: Path) -> list["BuiltVariant"]:
    if not built:
        raise InputError(f"Nothing is built in {root}. Run `modelkiln native build` first.")
    known = dict.fromkeys(variant.name for variant in built)
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"The variant {unknown[0]!r} is not built. {root} has {', '.join(known)}.")
    chosen = [variant for variant in built if not names or variant.name in names]
    return sorted(chosen, key=lambda variant: variant.name)


def _write(folder: Path, project: str, built: list["BuiltVariant"], pool: Executor) -> None:
    from modelkiln.nativebuild.packing.archives import write_archive
    from modelkiln.nativebuild.packing.contents import contents_of

    with staged_folder(folder, "payloads") as staged:
        entries, sums = [], []
        for variant in built:
            contents, archives = contents_of(variant), []
            size = sum(one.size for part in contents.archives.values() for one in part.values())
            with progress.stage(f"Packing {variant.name} for {variant.machine}", size) as advance:
                for suffix, members in contents.archives.items():
                    name = f"{project}-{variant.name}{suffix}.tar.gz"
                    digest = write_archive(staged / name, members, pool, advance)
                    archives.append({"name": name, "sha256": digest})
                    sums.append(f"{digest}  {name}\n")
            entry = {"variant": contents.fields, "folder": contents.folder}
            entries.append(entry | {"carried": contents.carried, "archives": archives})
            if contents.fields["requires"]:  # a tier is chosen before any is unpacked
                (staged / PROBE).parent.mkdir(exist_ok=True)
                shutil.copyfile(variant.folder.parent / PROBE, staged / PROBE)
        (staged / _CHECKSUMS).write_text("".join(sums))
        Manifest.write(
            staged, "payloads", source={"project": project}, options={"payloads": entries}
        )


def _install(packed: Path, destination: Path) -> None:
    listed = Manifest.read(packed, "payloads").files
    with staged_folder(destination, "payloads") as staged:
        for name in (*listed, MANIFEST):
            link_or_copy(packed / name, staged / name)
    progress.note(f"Installed in {destination}")
