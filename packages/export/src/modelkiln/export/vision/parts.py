"""The graphs of a vision-language model, in each layout."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract.bundle import DECODER, EMBEDDING, FIVE_PARTS, VISION
from modelkiln.export.architecture import Decoder
from modelkiln.export.graph.builder import INT64, Builder
from modelkiln.export.graph.decoder import BATCH, TOKENS, build_decoder, embed
from modelkiln.export.options import ExportOptions
from modelkiln.export.tensors import Tensors
from modelkiln.export.vision.description import GridTower, TileTower, VisionLanguage
from modelkiln.export.vision.five_parts import FiveParts
from modelkiln.export.vision.patches import build_patch_encoder
from modelkiln.export.vision.preprocessor import read_normalisation, read_preprocessor
from modelkiln.export.vision.tiles import build_tile_encoder


def build_parts(
    model: VisionLanguage, folder: Path, tensors: Tensors, options: ExportOptions
) -> dict[str, ir.Model]:
    """By the name of the part. `folder` is the checkpoint's."""
    decoder, tower = _as_stored(model.decoder, tensors), model.tower

    def built(part: str, write: Callable[[Builder], None]) -> ir.Model:
        graph = Builder(part, tensors, options.dialect)
        write(graph)
        return graph.finish()

    if options.sizes:
        assert isinstance(tower, GridTower)
        normalisation = read_normalisation(read_preprocessor(folder), tower)
        five = FiveParts(decoder, tower, options.sizes, normalisation)
        writers = (five.image, five.text, five.positions, five.splice, five.decode)
        return {part: built(part, write) for part, write in zip(FIVE_PARTS, writers, strict=True)}

    def embedding(graph: Builder) -> None:
        x = embed(graph, decoder, graph.input("input_ids", INT64, [BATCH, TOKENS]))
        graph.output("inputs_embeds", x, [BATCH, TOKENS, decoder.hidden_size])

    def encoder(graph: Builder) -> None:
        if isinstance(tower, TileTower):
            build_tile_encoder(graph, tower, decoder.hidden_size)
        else:
            build_patch_encoder(graph, tower, decoder.hidden_size)

    return {
        EMBEDDING: built(EMBEDDING, embedding),
        VISION: built(VISION, encoder),
        DECODER: build_decoder(decoder, tensors, options.dialect, embeds=True),
    }


def _as_stored(decoder: Decoder, tensors: Tensors) -> Decoder:
    """Qwen's checkpoints have the decoder directly under `model`, unless transformers 4.52 or a
    trainer saved them under the names that they have in memory.
    """
    flat = f"model.{decoder.modules.final_norm}.weight" in tensors
    return replace(decoder, prefix="model") if flat else decoder
