"""From a decoder graph to the folder of an engine that runs it in onnxruntime."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.contract.errors import RunnerError, UnsupportedError
from modelkiln.contract.onnx_files import external_tensors, load_model
from modelkiln.contract.onnx_tensors import file_of
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.engine.configs import context_length, model_config, setting
from modelkiln.engine.fallback.decoder import Decoder, cache_bytes
from modelkiln.engine.fallback.signature import BRANCH, Call
from modelkiln.engine.folders import engine_folder
from modelkiln.engine.footprint import Needs, choose_limits
from modelkiln.engine.graphs.folders import LIBRARY
from modelkiln.engine.lowering.positions import long_rope_choice
from modelkiln.engine.parts import Parts
from modelkiln.engine.plan import PLAN, WEIGHTS, Op, Plan, View
from modelkiln.engine.request import ONNXRUNTIME, Request

_FOLDER, _LIBRARY_FOLDER = "decoder", "operators"
_RING = "sliding_window_cache"
_KV_DTYPES = {"float32": "fp32", "float16": "fp16"}


def write_fallback(parts: Parts, request: Request) -> None:
    graph, config = parts.decoder, model_config(parts.bundle.path)
    library = None if request.so_library is None else OperatorLibrary.load(request.so_library)
    nodes = load_model(graph, skim=True).graph
    copied, image = parts.companions()
    stored = {f"{_FOLDER}/{name}": file for name, file in _graph_files(parts).items()}
    held = [*stored.values(), *(parts.vision_files().values() if parts.vision else ())]
    weights, positions = sum(f.stat().st_size for f in held), context_length(parts.bundle.path)
    choose_limits(replace(request, whole_context=False), Needs(weights), positions, image)

    with engine_folder(request) as staged:
        staged.copy(copied | stored)
        if any(node.attributes.get_int(_RING) for node in nodes):
            graph = _with_growing_cache(staged.path / _FOLDER / graph.name)
        with progress.stage("Trying the graph in onnxruntime"):
            decoder = Decoder(graph, parts.embedding, config, library, None, request.provider)
            vocabulary, slot, traits = _try(decoder)
        # A step makes a sequence's new cache beside its old one.
        needs = Needs(weights, slot, row=4 * vocabulary, position=slot)
        limits = choose_limits(request, needs, positions, image)
        # The plan only hands the graph's logits to the runner's sampler.
        logits, threshold = View(0, 0, vocabulary), _long_rope_after(nodes, config)
        ops = (Op("hidden_in", modules=(ONNXRUNTIME,), out=logits),)
        plan = Plan(parts.mode, limits, "fp32", (vocabulary,), logits, ops, threshold)
        plan.write(staged.path / PLAN)
        (staged.path / WEIGHTS).touch()
        staged.source, staged.config = parts.source, config
        staged.options = _options(parts, decoder) | traits | asdict(limits)
        staged.options |= {"profiling_detailed": request.profiling_detailed, "needs": asdict(needs)}
        if library is not None:
            if decoder.session.whole is None:  # otherwise the session has warned
                progress.note(decoder.session.summary())
            entry = library.copy_to(staged.path / _LIBRARY_FOLDER)
            staged.options[LIBRARY] = f"{_LIBRARY_FOLDER}/{entry}"


def _graph_files(parts: Parts) -> dict[str, Path]:
    """The decoder, any embedding, and their weights, by their names beside one another."""
    files: dict[str, Path] = {}
    for graph in filter(None, (parts.decoder, parts.embedding)):
        # Loading also checks that the weights lie in the graph's folder.
        stored = map(file_of, external_tensors(load_model(graph, skim=True)))
        files |= {file.relative_to(graph.parent).as_posix(): file for file in (graph, *stored)}
    return files


def _options(parts: Parts, decoder: Decoder) -> dict[str, Any]:
    dtype = next(iter(decoder.signature.empty.values())).dtype.name
    options: dict[str, Any] = {
        "mode": parts.mode,
        "backend": ONNXRUNTIME,
        "provider": decoder.session.provider,
        "kv_dtype": _KV_DTYPES.get(dtype, dtype),
        "decoder": f"{_FOLDER}/{parts.decoder.name}",
    }
    if parts.embedding and (embeds := decoder.embed(Call([0], 0, 1))) is not None:
        options["embedding"] = f"{_FOLDER}/{parts.embedding.name}"
        options["hidden_size"] = embeds.shape[-1]
        if parts.vision_mode is not None:
            options["vision_mode"] = parts.vision_mode
    return options


def _try(decoder: Decoder) -> tuple[int, int, dict[str, bool]]:
    """The vocabulary, the cache's bytes for a token, and which calls the graph takes."""
    try:
        logits, first = decoder.run(Call([0, 0], 0, 2), None)
        _, second = decoder.run(Call([0], 2, 1), first)
    except RunnerError as error:
        raise UnsupportedError(f"The graph does not run with a growing cache. {error}") from error
    # A merged graph's branch for a cache may have been traced for one token, and so have no mask.
    chunks = BRANCH not in decoder.signature
    try:
        decoder.run(Call([0, 0], 3, 2), second)
    except RunnerError:
        chunks = False
    traits = {"takes_chunks": chunks, "gives_every_row": len(logits) == 2}
    progress.debug(f"Inputs: {', '.join(port.name for port in decoder.session.get_inputs())}")
    progress.debug(f"The graph's traits: {traits}")
    return logits.shape[1], cache_bytes(second) - cache_bytes(first), traits


def _with_growing_cache(graph: Path) -> Path:
    """A ring of fixed size saves a windowed layer memory, and gives the same results."""
    model = onnx.load(graph, load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == _RING:
            attribute.i = 0
    graph.write_bytes(model.SerializeToString())
    return graph


def _long_rope_after(nodes: ir.Graph, config: dict[str, Any]) -> int:
    if found := next(filter(None, map(long_rope_choice, nodes)), None):
        return found
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if not isinstance(rope, dict) or "long_factor" not in rope:
        return 0
    return setting(rope | config, "original_max_position_embeddings") or 0
