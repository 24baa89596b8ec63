"""Writing the graphs of a known family, with what travels beside them."""

from pathlib import Path

from modelkiln.contract import Bundle, progress
from modelkiln.contract.bundle import UNQUANTIZED, WHOLE, graph_name
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.onnx_files import save_model, weight_bytes
from modelkiln.contract.textfiles import read_json
from modelkiln.export.checkpoint import Checkpoint
from modelkiln.export.companions import copy_companions
from modelkiln.export.derived import keep_derived
from modelkiln.export.families import describe
from modelkiln.export.graph.decoder import build_decoder
from modelkiln.export.layout import CONFIG
from modelkiln.export.options import ExportOptions
from modelkiln.export.tensors import Tensors
from modelkiln.export.vision.description import VisionLanguage
from modelkiln.export.vision.parts import build_parts
from modelkiln.export.vision.preprocessor import PREPROCESSOR


def write_bundle(
    checkpoint: Checkpoint, folder: Path, earlier: Bundle, options: ExportOptions
) -> None:
    source = checkpoint.folder
    model = describe(source)
    options.check(model)
    tensors = Tensors(source)
    if isinstance(model, VisionLanguage):
        parts, config = build_parts(model, source, tensors, options), model.config
    else:
        parts = {WHOLE: build_decoder(model, tensors, options.dialect)}
        config = read_json(source / CONFIG)
        config.setdefault("max_position_embeddings", model.positions)  # the family's default
    tensors.refuse_unused()
    copy_companions(source, folder, config)
    if isinstance(model, VisionLanguage) and not (folder / PREPROCESSOR).exists():
        progress.note(f"The checkpoint has no {PREPROCESSOR}, which says how to prepare an image.")
    with progress.stage("Exporting to ONNX", sum(map(weight_bytes, parts.values()))) as advance:
        for part, graph in parts.items():
            save_model(graph, folder / graph_name(UNQUANTIZED, part), advance)
        recorded = keep_derived(earlier, folder) | options.recorded()
        Manifest.write(folder, "bundle", source=checkpoint.identity, options=recorded)
