"""Writing the graphs of a known family, with what travels beside them."""

from pathlib import Path

from modelkiln.contract import Bundle, progress
from modelkiln.contract.bundle import UNQUANTIZED, graph_name
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.onnx_files import save_model, weight_bytes
from modelkiln.export.checkpoint import Checkpoint
from modelkiln.export.companions import copy_companions
from modelkiln.export.derived import keep_derived
from modelkiln.export.families import describe
from modelkiln.export.graph.decoder import build_decoder
from modelkiln.export.tensors import Tensors


def write_bundle(
    checkpoint: Checkpoint, folder: Path, earlier: Bundle, *, dialect: str, layout: str
) -> None:
    decoder = describe(checkpoint.folder)
    tensors = Tensors(checkpoint.folder)
    model = build_decoder(decoder, tensors, dialect)
    tensors.refuse_unused()
    copy_companions(checkpoint.folder, folder, decoder.positions)
    with progress.stage("Exporting to ONNX", weight_bytes(model)) as advance:
        save_model(model, folder / graph_name(UNQUANTIZED), advance)
        options = keep_derived(earlier, folder) | {"dialect": dialect}
        Manifest.write(folder, "bundle", source=checkpoint.identity, options=options)
