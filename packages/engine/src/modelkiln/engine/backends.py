"""Which back end a graph gets."""

from modelkiln.contract import progress
from modelkiln.contract.errors import UnsupportedError
from modelkiln.engine.folders import engine_folder
from modelkiln.engine.lowering.building import write_native
from modelkiln.engine.lowering.translate import NotLowered
from modelkiln.engine.parts import Parts
from modelkiln.engine.request import Request


def build_engine(request: Request) -> None:
    if request.eagle_draft:
        from modelkiln.engine.eagle.building import write_draft

        with engine_folder(request) as staged:
            write_draft(request, staged)
        return
    parts = Parts.choose(request.onnx_dir, request.mode, request.vision_mode)
    progress.debug(f"Reading {parts.decoder}")
    parts.check_unchanged()
    if request.needs_onnxruntime:
        _write_fallback(parts, request)
        return
    try:
        program = parts.program(request.profiling_detailed)
    except NotLowered as stop:
        if request.needs_native:
            raise UnsupportedError(
                f"{stop} Leave out {', '.join(request.needs_native)} to run it in onnxruntime."
            ) from None
        try:
            _write_fallback(parts, request)
        except UnsupportedError as error:
            raise UnsupportedError(f"{stop} {error}") from error
        progress.warn(f"{stop} The engine runs it in onnxruntime.")
    else:
        write_native(parts, program, request)


def _write_fallback(parts: Parts, request: Request) -> None:
    from modelkiln.engine.fallback.building import write_fallback

    write_fallback(parts, request)
