"""Everything in the output bundle but the new graph: kept graphs, companions and the manifest."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, OutputError
from modelkiln.contract.bundle import COMPANION_FILES, UNQUANTIZED, graph_name
from modelkiln.contract.manifest import Manifest, hash_json
from modelkiln.contract.output import link_or_copy, staged_folder
from modelkiln.contract.textfiles import read_json, write_json
from modelkiln.quantize.source import Source


@contextmanager
def staged_bundle(
    output: Path, source: Source, mode: str, record: dict[str, Any]
) -> Iterator[Path]:
    """Yield the folder in which to write the graph of `mode`. `record` goes in the manifest."""
    with staged_folder(output, "bundle") as staged:
        earlier = _earlier_to_keep(output, source)
        for file in source.companions:
            # One that someone added to the output stays theirs, and is carried over.
            if earlier is None or file.name in earlier.files or not file.parent.samefile(output):
                shutil.copyfile(file, staged / file.name)
        kept = []
        if earlier is not None:
            for name in earlier.files:
                if not name.startswith(graph_name(mode)) and not (staged / name).exists():
                    earlier.check_sizes(output, [name])
                    link_or_copy(output / name, staged / name)
                    kept.append(name)

        yield staged

        _declare_external_data(staged)
        made_from = {"graph": source.digest, "origin": source.origin}
        options = {} if earlier is None else earlier.options
        written = Manifest.write(
            staged,
            "bundle",
            source=made_from if earlier is None else earlier.source,
            options={**options, "quantized": {**options.get("quantized", {}), mode: record}},
        )
        # The new manifest must not vouch for a graph that was damaged under the old one.
        for name in kept:
            if earlier is not None and name not in COMPANION_FILES:
                earlier.check_content(output, name, written.files[name].hash)


def _earlier_to_keep(output: Path, source: Source) -> Manifest | None:
    """The output's manifest, if the graphs that it lists are of the same model as `source`."""
    earlier = Bundle(output).manifest
    if earlier is None:
        return None
    original = graph_name(UNQUANTIZED)
    if original not in earlier.files:
        return earlier if earlier.source.get("graph") == source.digest else None
    hashes = [
        earlier.files[name].hash for name in sorted(earlier.files) if name.startswith(original)
    ]
    if hash_json(hashes) != source.digest:
        raise OutputError(
            f"{output} holds another unquantized model, which would be lost. "
            "Choose a new folder, or remove that one."
        )
    return earlier


def _declare_external_data(bundle: Path) -> None:
    """Tell transformers.js how many data files each graph has."""
    path = bundle / "config.json"
    if not path.exists():
        return
    config = read_json(path)
    settings = config.get("transformers.js_config")
    counts = {
        graph.name: sum(
            file.name.startswith(graph.name + "_data") for file in graph.parent.iterdir()
        )
        for graph in sorted(bundle.glob("onnx/*.onnx"))
    }
    config["transformers.js_config"] = {
        **(settings if isinstance(settings, dict) else {}),
        "use_external_data_format": counts,
    }
    write_json(path, config)
