"""Which back end a graph gets."""

from modelkiln.contract import progress
from modelkiln.contract.bundle import Bundle
from modelkiln.contract.errors import UnsupportedError
from modelkiln.contract.onnx_damage import reading_weights
from modelkiln.engine.folders import engine_folder
from modelkiln.engine.graphs.building import build_graph, find_graph
from modelkiln.engine.lowering.building import write_native
from modelkiln.engine.lowering.translate import NotLowered
from modelkiln.engine.parts import Parts, lone_genai_graph, may_hold_decoder, refuse_draft
from modelkiln.engine.request import NATIVE, Request


def build_engine(request: Request) -> None:
    if request.eagle_draft:
        from modelkiln.engine.eagle.building import write_draft

        with engine_folder(request) as staged, reading_weights(request.onnx_dir):
            write_draft(request, staged)
        return
    refuse_draft(request.onnx_dir)
    if not may_hold_decoder(request.onnx_dir) and _built_as_graph(request):
        return
    parts = Parts.choose(request.onnx_dir, request.mode, request.vision_mode)
    progress.debug(f"Reading {parts.decoder}")
    parts.check_unchanged()
    if request.needs_onnxruntime:
        if not _built_as_graph(request):
            _write_fallback(parts, request)
        return
    with reading_weights(parts.decoder, parts.embedding):
        try:
            program = parts.program(request.profiling_detailed)
        except NotLowered as stop:
            if request.backend == NATIVE or not _built_as_graph(request):
                _fall_back(parts, request, str(stop))
        else:
            write_native(parts, program, request)


def _built_as_graph(request: Request) -> bool:
    """Build the engine if its graph is no decoder."""
    if lone_genai_graph(Bundle(request.onnx_dir)):
        return False
    graph = find_graph(request.onnx_dir, request.mode)
    if graph is not None and request.whole_context:
        raise UnsupportedError(
            f"{graph} has no cache inputs, so it cannot generate text. Run it with "
            "`modelkiln exec`, or export the model with its past keys and values."
        )
    if graph is not None:
        build_graph(graph, request)
    return graph is not None


def _fall_back(parts: Parts, request: Request, stop: str) -> None:
    if request.needs_native:
        raise UnsupportedError(
            f"{stop} Leave out {', '.join(request.needs_native)} to run it in onnxruntime."
        ) from None
    try:
        _write_fallback(parts, request)
    except UnsupportedError as error:
        raise UnsupportedError(f"{stop} {error}") from error
    progress.warn(f"{stop} The engine runs it in onnxruntime.")


def _write_fallback(parts: Parts, request: Request) -> None:
    from modelkiln.engine.fallback.building import write_fallback

    write_fallback(parts, request)
