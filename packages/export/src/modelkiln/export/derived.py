"""What becomes of the graphs that later stages added to a bundle that is exported again."""

from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, DamagedFileError, progress
from modelkiln.contract.bundle import UNQUANTIZED, part_and_mode
from modelkiln.contract.manifest import hash_file, list_files
from modelkiln.contract.onnx_bundles import declare_external_data
from modelkiln.contract.output import link_or_copy


def keep_derived(earlier: Bundle, staged: Path) -> dict[str, Any]:
    """Keep them if the new graphs are those they came from. Returns the options to keep too.

    It is all or none, as a mode that lacks one of its parts cannot run.
    """
    manifest = earlier.manifest
    if manifest is None:
        return {}
    graphs = {name: record for name, record in manifest.files.items() if name.startswith("onnx/")}
    derived = [name for name in graphs if _mode(name) != UNQUANTIZED]
    if not derived:
        return {}
    written = [name for name in list_files(staged) if name.startswith("onnx/")]
    made = {name: hash_file(staged / name) for name in written}
    try:
        if made == {name: graphs[name].hash for name in graphs if name not in derived}:
            for name in derived:
                manifest.check_content(earlier.path, name)
            for name in derived:
                link_or_copy(earlier.path / name, staged / name)
            declare_external_data(staged)
            return manifest.options
        reason = "not quantized from the graph that replaces it"
    except DamagedFileError:
        reason = "damaged"
    dropped = ", ".join(name for name in derived if name.endswith(".onnx"))
    progress.note(f"Dropping {dropped} from {earlier.path}: {reason}.")
    return {}


def _mode(name: str) -> str:
    """Of a graph, or of a file of its data."""
    return part_and_mode(Path(name.rpartition(".onnx")[0] + ".onnx"))[1]
