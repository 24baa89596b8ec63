"""From a checkpoint to a bundle."""

import os
from pathlib import Path

from modelkiln.contract import Bundle, progress
from modelkiln.contract.bundle import UNQUANTIZED, graph_name
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.output import staged_folder
from modelkiln.export.checkpoint import Checkpoint, locate
from modelkiln.export.companions import copy_companions
from modelkiln.export.derived import keep_derived

_OPTIONS = {"dialect": "onnxruntime"}


def export(
    model: str | os.PathLike[str], output: str | os.PathLike[str], *, revision: str | None = None
) -> Bundle:
    """Write `model`, a Hub id or a checkpoint folder, as the bundle `output`.

    `revision` is a branch, tag or commit on the Hub. A failure leaves `output` as it was.
    """
    destination = Path(output)
    # Staging comes first, so that a bad destination is found before any download.
    with staged_folder(destination, "bundle") as staged:
        _write(locate(model, revision), staged, Bundle(destination))
    return Bundle(destination)


def _write(checkpoint: Checkpoint, folder: Path, earlier: Bundle) -> None:
    from modelkiln.contract.onnx_files import save_model, weight_bytes
    from modelkiln.export.families import describe
    from modelkiln.export.graph.decoder import build_decoder
    from modelkiln.export.tensors import Tensors

    decoder = describe(checkpoint.folder)
    model = build_decoder(decoder, Tensors(checkpoint.folder))
    copy_companions(checkpoint.folder, folder, decoder.positions)
    with progress.stage("Exporting to ONNX", weight_bytes(model)) as advance:
        save_model(model, folder / graph_name(UNQUANTIZED), advance)
        options = keep_derived(earlier, folder) | _OPTIONS
        Manifest.write(folder, "bundle", source=checkpoint.identity, options=options)
