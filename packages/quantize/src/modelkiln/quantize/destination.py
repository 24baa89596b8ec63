"""Everything in the output bundle but the new graphs: kept graphs, companions and the manifest."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, OutputError
from modelkiln.contract.bundle import COMPANION_FILES, UNQUANTIZED, WHOLE, graph_name
from modelkiln.contract.manifest import Manifest, hash_json
from modelkiln.contract.onnx_bundles import declare_external_data
from modelkiln.contract.output import link_or_copy, staged_folder
from modelkiln.quantize.source import Source, own_parts

Record = dict[str, Any]


@contextmanager
def staged_bundle(
    output: Path, source: Source, records: dict[str, dict[str, Record]]
) -> Iterator[Path]:
    """Yield the folder in which to write the chosen parts in the modes that are keys of `records`.

    By the end, that has what the manifest is to say of each part.
    """
    with staged_folder(output, "bundle") as staged:
        earlier = _earlier_to_keep(output, source)
        for file in source.companions:
            # One that someone added to the output stays theirs, and is carried over.
            if earlier is None or file.name in earlier.files or not file.parent.samefile(output):
                shutil.copyfile(file, staged / file.name)
        replaced = tuple(graph_name(mode, part) for mode in records for part in source.chosen)
        kept = []
        if earlier is not None:
            for name in earlier.files:
                if not name.startswith(replaced) and not (staged / name).exists():
                    earlier.check_sizes(output, [name])
                    link_or_copy(output / name, staged / name)
                    kept.append(name)

        yield staged

        declare_external_data(staged)
        made_from = {
            "graph": source.digest,
            "origin": source.origin,
            "folder_with_fp32": str(source.folder.resolve()),
        }
        options = source.options if earlier is None else earlier.options
        modes = dict(options.get("quantized", {}))
        for mode, by_part in records.items():
            before = modes[mode].get("parts", {WHOLE: modes[mode]}) if mode in modes else {}
            modes[mode] = mode_record(before | by_part, several=len(source.parts) > 1)
        written = Manifest.write(
            staged,
            "bundle",
            source=made_from if earlier is None else earlier.source,
            options={**options, "quantized": modes},
        )
        # The new manifest must not vouch for a graph that was damaged under the old one.
        for name in kept:
            if earlier is not None and name not in COMPANION_FILES:
                earlier.check_content(output, name, written.files[name].hash)


def mode_record(records: dict[str, Record], *, several: bool = False) -> Record:
    """What a manifest says of one mode, from each part's record. `several`: more may follow."""
    if records.keys() == {WHOLE} and not several:
        return records[WHOLE]
    return {"parts": dict(sorted(records.items()))}


def _earlier_to_keep(output: Path, source: Source) -> Manifest | None:
    """The output's manifest, if the graphs that it lists are of the same model as `source`."""
    earlier = Bundle(output).manifest
    if earlier is None or (output.samefile(source.folder) and _lists_source(earlier, source)):
        return earlier
    parts = [
        part for part in Bundle(output).parts if graph_name(UNQUANTIZED, part) in earlier.files
    ]
    originals = tuple(graph_name(UNQUANTIZED, part) for part in own_parts(parts))
    if not originals:
        return earlier if earlier.source.get("graph") == source.digest else None
    names = [name for name in sorted(earlier.files) if name.startswith(originals)]
    if hash_json([earlier.files[name].hash for name in names]) != source.digest:
        raise OutputError(
            f"{output} holds another unquantized model, which would be lost. "
            "Choose a new folder, or remove that one."
        )
    return earlier


def _lists_source(manifest: Manifest, source: Source) -> bool:
    """Whether every source graph is the bundle's own, and not a file that someone put there."""
    return all(
        graph_name(UNQUANTIZED, name) in manifest.files
        and part.graph == source.folder / graph_name(UNQUANTIZED, name)
        for name, part in source.parts.items()
    )
