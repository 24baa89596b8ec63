"""From a decoder graph to the folder of an engine that runs it in onnxruntime."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.contract.errors import RunnerError, UnsupportedError
from modelkiln.contract.onnx_files import data_files, load_model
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
    if parts.embedding is not None:
        raise UnsupportedError(
            f"The onnxruntime back end runs text models of one graph, and {parts.bundle.path} has "
            "a vision-language model. Quantize it in a mode that lowers, such as q4."
        )
    library = None if request.so_library is None else OperatorLibrary.load(request.so_library)
    copied, _ = parts.companions()
    nodes = load_model(graph, skim=True).graph  # which also checks where the weights lie
    long_rope_after = _long_rope_after(nodes, config)
    ring = any(node.attributes.get_int(_RING) for node in nodes)
    files = [graph, *data_files(graph)]
    copied |= {f"{_FOLDER}/{file.relative_to(graph.parent).as_posix()}": file for file in files}
    weights, positions = sum(f.stat().st_size for f in files), context_length(parts.bundle.path)
    choose_limits(request, Needs(weights), positions, 0)

    with engine_folder(request) as staged:
        staged.copy(copied)
        tried = _with_growing_cache(staged.path / _FOLDER / graph.name) if ring else graph
        with progress.stage("Trying the graph in onnxruntime"):
            decoder = Decoder(tried, config, library, None, request.provider)
            vocabulary, slot, traits = _try(decoder)
        # A step makes a sequence's new cache beside its old one.
        needs = Needs(weights, slot, row=4 * vocabulary, position=slot)
        limits = choose_limits(request, needs, positions, 0)
        dtype = next(iter(decoder.signature.empty.values())).dtype.name
        kv_dtype, logits = _KV_DTYPES.get(dtype, dtype), View(0, 0, vocabulary)
        # The plan only hands the graph's logits to the runner's sampler.
        ops = (Op("hidden_in", out=logits),)
        plan = Plan(parts.mode, limits, "fp32", (vocabulary,), logits, ops, long_rope_after)
        plan.write(staged.path / PLAN)
        (staged.path / WEIGHTS).touch()
        staged.source, staged.config = parts.source, config
        staged.options = {"mode": parts.mode, "backend": ONNXRUNTIME, "kv_dtype": kv_dtype}
        staged.options |= asdict(limits) | {"profiling_detailed": request.profiling_detailed}
        staged.options |= {"decoder": f"{_FOLDER}/{graph.name}", "needs": asdict(needs), **traits}
        staged.options["provider"] = decoder.session.provider
        if library is not None:
            progress.note(decoder.session.summary())
            entry = library.copy_to(staged.path / _LIBRARY_FOLDER)
            staged.options[LIBRARY] = f"{_LIBRARY_FOLDER}/{entry}"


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
