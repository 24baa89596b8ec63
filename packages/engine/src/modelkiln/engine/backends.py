"""Which back end a graph gets."""

from modelkiln.engine.folders import engine_folder
from modelkiln.engine.lowering.building import write_native
from modelkiln.engine.parts import Parts
from modelkiln.engine.request import Request


def build_engine(request: Request) -> None:
    if request.eagle_draft:
        from modelkiln.engine.eagle.building import write_draft

        with engine_folder(request) as staged:
            write_draft(request, staged)
        return
    parts = Parts.choose(request.onnx_dir, request.mode, request.vision_mode)
    parts.check_unchanged()
    write_native(parts, parts.program(), request)
