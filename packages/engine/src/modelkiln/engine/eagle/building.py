"""`build --eagle-draft`."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.onnx_weights import find_weight
from modelkiln.contract.textfiles import read_json
from modelkiln.engine.eagle.pairing import BRANCHES, TOKEN_IDS, Needs
from modelkiln.engine.folders import Staged
from modelkiln.engine.lowering.buffers import Buffers
from modelkiln.engine.lowering.building import draft_limits, set_activations
from modelkiln.engine.lowering.emit import emit
from modelkiln.engine.lowering.fusion import fuse
from modelkiln.engine.lowering.program import Program, Step, Value
from modelkiln.engine.lowering.translate import translate_output
from modelkiln.engine.lowering.translator import Activation, Translator
from modelkiln.engine.packing import WeightFile
from modelkiln.engine.parts import Parts
from modelkiln.engine.plan import PLAN, WEIGHTS, Op, Plan
from modelkiln.engine.request import Request

# In the order in which a row's line holds them.
INPUTS = ("inputs_embeds", "hidden_states_input", "hidden_states_from_draft")


def write_draft(request: Request, staged: Staged) -> None:
    if request.max_lora_rank:
        raise InputError("A draft takes no adapters. Give max_lora_rank to the base's build.")
    parts = Parts.choose(request.onnx_dir, request.mode, request.vision_mode)
    parts.check_unchanged()
    graph, source = load_model(parts.decoder).graph, str(parts.decoder)
    widths = _input_widths(graph, source)
    needs = _needs(parts.bundle.path / "config.json", widths)
    program, ids = _program(graph, source, widths, needs, request.profiling_detailed)
    quantized = set_activations(program, request.activations)
    kv_dtype = request.kv_dtype or ("fp16" if quantized else "fp32")
    fuse(program)
    buffers = Buffers(program)
    limits = draft_limits(request, program, buffers, kv_dtype)
    with progress.stage("Building the draft"), (staged.path / WEIGHTS).open("xb") as file:
        ops = tuple(emit(program, buffers, WeightFile(file), limits.max_kv_cache_capacity))
    result = buffers.view(program.logits)
    Plan(parts.mode, limits, kv_dtype, tuple(buffers.widths), result, ops).write(staged.path / PLAN)
    (staged.path / TOKEN_IDS).write_bytes(ids.astype("<i4").tobytes())
    staged.source = parts.source
    staged.options = {"mode": parts.mode, "kv_dtype": kv_dtype, "needs": asdict(needs)}
    staged.options |= {"activations": request.activations, **asdict(limits)}


def _input_widths(graph: ir.Graph, source: str) -> list[int]:
    found = {value.name: value.shape[-1] for value in graph.inputs if value.shape}
    widths = [width for name in INPUTS if isinstance(width := found.get(name), int)]
    if len(widths) < len(INPUTS) or widths[0] != widths[2] or widths[1] % 3:
        raise InputError(
            f"{source} is not an EAGLE draft, whose graph takes {', '.join(INPUTS)}. Export a "
            "draft's checkpoint, or build this model with --eagle-base."
        )
    return widths


def _needs(path: Path, widths: list[int]) -> Needs:
    config = read_json(path)
    match config.get("vocab_size"), config.get("eagle_aux_hidden_state_layer_ids") or None:
        case int(vocab), None | [int(), int(), int()] as layers:
            return Needs(widths[0], widths[1] // 3, vocab, layers and list(layers))
    raise DamagedFileError(
        f"{path} must have the base's vocab_size, and three eagle_aux_hidden_state_layer_ids or "
        "none. Export the draft again."
    )


def _program(
    graph: ir.Graph, source: str, widths: list[int], needs: Needs, detailed: bool
) -> tuple[Program, npt.NDArray[np.int64]]:
    """Its result is a row's likeliest tokens, and its tap the state that the next row brings."""
    state = Translator(detailed)
    line, offset = state.emit(Step(Op("hidden_in")), sum(widths)), 0
    inputs = {value.name: value for value in graph.inputs}
    for name, width in zip(INPUTS, widths, strict=True):
        state.known[inputs[name]] = Activation(Value(width, line, offset))
        offset += width
    logits = translate_output(state, graph, source, "logits")
    outputs = {value.name: value for value in graph.outputs}
    passed = _translated(state, outputs.get("hidden_states"))
    offsets = find_weight(outputs.get("d2t"))
    if passed is None or offsets is None or offsets.shape != (logits.width,):
        raise UnsupportedError(
            f"{source} must give hidden_states, and a d2t of {logits.width:,} stored offsets. "
            "Export the draft again."
        )
    ids = offsets.read().astype(np.int64) + np.arange(logits.width)
    if ids.min() < 0 or ids.max() >= needs.base_vocab_size:
        raise DamagedFileError(
            f"The d2t of {source} leads to token {ids[np.abs(ids).argmax()]:,}, but vocab_size is "
            f"{needs.base_vocab_size:,}. Export the draft again."
        )
    state.steps.append(Step(Op("tap"), a=passed.value))
    best = state.emit(Step(Op("top_k"), a=logits), 2 * min(BRANCHES, logits.width))
    return Program(state.steps, best), ids


def _translated(state: Translator, value: ir.Value | None) -> Activation | None:
    """An fp16 graph casts its outputs, in nodes that the logits do not need."""
    while value is not None and value not in state.known:
        node = value.producer()
        value = node.inputs[0] if node and node.op_type in ("Cast", "Identity") else None
    return None if value is None else state.known[value]
