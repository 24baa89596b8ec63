"""From a decoder graph to the folder of an engine that runs it in onnxruntime."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.contract.configs import setting
from modelkiln.contract.errors import RunnerError, UnsupportedError
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.providers import CPU, Shapes, Tuning, check_starts, find_provider, runtime
from modelkiln.engine.configs import context_length, model_config
from modelkiln.engine.fallback.decoder import Decoder, cache_bytes
from modelkiln.engine.fallback.shapes import TRIED_PAST, TRIED_ROWS, decoder_shapes
from modelkiln.engine.fallback.signature import BRANCH, Array, Call
from modelkiln.engine.folders import engine_folder
from modelkiln.engine.footprint import Needs, choose_limits
from modelkiln.engine.graphs import compiled
from modelkiln.engine.graphs.folders import LIBRARY, LIBRARY_FOLDER
from modelkiln.engine.lowering.positions import long_rope_choice
from modelkiln.engine.parts import Parts, graph_files
from modelkiln.engine.plan import PLAN, WEIGHTS, Op, Plan, View
from modelkiln.engine.request import ONNXRUNTIME, Request

_FOLDER = "decoder"
_RING = "sliding_window_cache"
_KV_DTYPES = {"float32": "fp32", "float16": "fp16"}
# For `run`. A provider that compiles for a range of shapes sets memory aside for the greatest.
_BOUNDED_CONTEXT = 8192
_MOST_DIFFERENCE = 0.3  # of the norm of the logits, less each row's mean
_RULED_OUT = 1e4  # no token's own logit is so far from 0
_ROUNDING = ("QuantizeLinear", "DynamicQuantizeMatMul", "QAttention")


def write_fallback(parts: Parts, request: Request) -> None:
    graph, config = parts.decoder, model_config(parts.bundle.path)
    library = None if request.so_library is None else OperatorLibrary.load(request.so_library)
    nodes, provider = load_model(graph, skim=True).graph, find_provider(request.provider)
    if library is None:
        compiled.refuse_operators(nodes, provider, graph)
    check_starts(provider)
    copied, image = parts.companions()
    files = graph_files(graph, parts.embedding)
    stored = {f"{_FOLDER}/{name}": file for name, file in files.items()}
    held = [*stored.values(), *(parts.vision_files().values() if parts.vision else ())]
    weights, positions = sum(f.stat().st_size for f in held), context_length(parts.bundle.path)
    if provider.bounded and request.whole_context:
        tokens = min(positions or _BOUNDED_CONTEXT, _BOUNDED_CONTEXT)
        request = replace(
            request, whole_context=False, max_input_len=tokens, max_kv_cache_capacity=tokens
        )
    limits = choose_limits(replace(request, whole_context=False), Needs(weights), positions, image)
    threshold = _long_rope_after(nodes, config)
    shapes: Shapes = {}
    if provider.bounded and library is None:
        shapes = decoder_shapes(nodes, config, str(graph), limits, threshold)

    with engine_folder(request) as staged:
        staged.copy(copied | stored)
        if any(node.attributes.get_int(_RING) for node in nodes):
            graph = _with_growing_cache(staged.path / _FOLDER / graph.name)
        tuning = Tuning() if library else compiled.staged_tuning(staged.path, provider, shapes)
        opener = partial(Decoder, graph, parts.embedding, config, library, None)
        verb = "Compiling" if provider.compiles else "Trying"
        with progress.stage(f"{verb} the graph in onnxruntime"):
            expected = None if provider.name == CPU else _on_the_cpu(opener)
            decoder = opener(request.provider, None, tuning)
            found, slot, traits = _try(decoder)
            if expected is not None:
                _compare(found, expected, decoder.session.provider, nodes)
        compiled.warn_of_the_cpu(decoder.session)
        if parts.vision and provider.name != CPU:
            progress.warn(f"The vision encoder runs on the CPU provider, not on {provider}.")
        vocabulary = found.shape[1]
        # A step makes a sequence's new cache beside its old one.
        needs = Needs(weights, slot, row=4 * vocabulary, position=slot)
        limits = choose_limits(request, needs, positions, image)
        # The plan only hands the graph's logits to the runner's sampler.
        logits = View(0, 0, vocabulary)
        ops = (Op("hidden_in", modules=(ONNXRUNTIME,), out=logits),)
        plan = Plan(parts.mode, limits, "fp32", (vocabulary,), logits, ops, threshold)
        plan.write(staged.path / PLAN)
        (staged.path / WEIGHTS).touch()
        staged.source, staged.config = parts.source, config
        staged.options = _options(parts, decoder) | traits | asdict(limits)
        staged.options |= compiled.record(decoder.session, tuning)
        staged.options |= {"profiling_detailed": request.profiling_detailed, "needs": asdict(needs)}
        if library is not None:
            if decoder.session.whole is None:  # otherwise the session has warned
                progress.note(decoder.session.summary())
            entry = library.copy_to(staged.path / LIBRARY_FOLDER)
            staged.options[LIBRARY] = f"{LIBRARY_FOLDER}/{entry}"


def _options(parts: Parts, decoder: Decoder) -> dict[str, Any]:
    dtype = next(iter(decoder.signature.empty.values())).dtype.name
    options: dict[str, Any] = {
        "mode": parts.mode,
        "backend": ONNXRUNTIME,
        "kv_dtype": _KV_DTYPES.get(dtype, dtype),
        "decoder": f"{_FOLDER}/{parts.decoder.name}",
    }
    if parts.embedding and (embeds := decoder.embed(Call([0], 0, 1))) is not None:
        options["embedding"] = f"{_FOLDER}/{parts.embedding.name}"
        options["hidden_size"] = embeds.shape[-1]
        if parts.vision_mode is not None:
            options["vision_mode"] = parts.vision_mode
    return options


def _try(decoder: Decoder) -> tuple[Array, int, dict[str, bool]]:
    """Some logits, the cache's bytes for a token, and which calls the graph takes."""
    try:
        logits, first = decoder.run(Call([0, 1], 0, 2), None)
        stepped, second = decoder.run(Call([0], 2, 1), first)
    except RunnerError as error:
        raise UnsupportedError(f"The graph does not run with a growing cache. {error}") from error
    # A merged graph's branch for a cache may have been traced for one token, and so have no mask.
    chunks = BRANCH not in decoder.signature
    try:
        decoder.run(Call([0] * TRIED_ROWS, TRIED_PAST, TRIED_ROWS), second)
    except RunnerError:
        chunks = False
    traits = {"takes_chunks": chunks, "gives_every_row": len(logits) == 2}
    progress.debug(f"Inputs: {', '.join(port.name for port in decoder.session.get_inputs())}")
    progress.debug(f"The graph's traits: {traits}")
    return np.vstack([logits, stepped]), cache_bytes(second) - cache_bytes(first), traits


def _as_written(options: Any) -> None:
    """Or the CPU provider would keep every weight in fp32, and round the activations of `q4`."""
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")


def _on_the_cpu(opener: Callable[..., Decoder]) -> Array | None:
    try:
        return _try(opener(CPU, _as_written))[0]
    except UnsupportedError as error:  # such as a graph with operators that only CUDA has
        progress.warn("The CPU provider cannot run this graph, so its logits go unchecked.")
        progress.debug(str(error))
        return None


def _compare(found: Array, expected: Array, provider: str, graph: ir.Graph) -> None:
    """A row's mean changes no answer, and can be nearly all of its norm."""
    kept = np.abs(expected) < _RULED_OUT
    both = np.where(kept, [found, expected], 0).astype(np.float64)
    both -= kept * both.sum(2, keepdims=True) / np.maximum(kept.sum(1, keepdims=True), 1)
    difference, size = np.linalg.norm(both[0] - both[1]), np.linalg.norm(both[1])
    if difference <= _MOST_DIFFERENCE * size:
        return
    if not np.isfinite(difference):
        fault = "its logits are not finite"
    else:
        fault = f"its logits are {difference / size:.0%} away from the CPU provider's"
        # Then two right runs can be as far apart, as each rounding sets off others.
        if any(node.op_type.endswith(_ROUNDING) for node in graph.all_nodes()):
            progress.warn(
                f"{provider} may get this graph wrong: {fault}. That can also come of rounding "
                "activations to 8 bits, which the mode q8w does not do."
            )
            return
    raise RunnerError(
        f"{provider} gets this graph wrong: {fault}. Build it in another mode, or for another "
        "provider."
    )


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
