"""What becomes of the graphs that later stages added to a bundle that is exported again."""

from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, DamagedFileError, progress
from modelkiln.contract.bundle import UNQUANTIZED, graph_name
from modelkiln.contract.manifest import hash_file
from modelkiln.contract.output import link_or_copy


def keep_derived(earlier: Bundle, staged: Path) -> dict[str, Any]:
    """Keep them if the new graph is the one they came from. Returns the options to keep too."""
    manifest, original = earlier.manifest, graph_name(UNQUANTIZED)
    if manifest is None:
        return {}
    graphs = {name: record for name, record in manifest.files.items() if name.startswith("onnx/")}
    derived = [name for name in graphs if not name.startswith(original)]
    if not derived:
        return {}
    made = {name: hash_file(staged / name) for name in (original, f"{original}_data")}
    try:
        if all(name in graphs and graphs[name].hash == digest for name, digest in made.items()):
            for name in derived:
                manifest.check_content(earlier.path, name)
            for name in derived:
                link_or_copy(earlier.path / name, staged / name)
            return manifest.options
        reason = "not quantized from the graph that replaces it"
    except DamagedFileError:
        reason = "damaged"
    dropped = ", ".join(name for name in derived if name.endswith(".onnx"))
    progress.note(f"Dropping {dropped} from {earlier.path}: {reason}.")
    return {}
