"""Building an engine from a graph that is no decoder."""

from dataclasses import fields, replace
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.bundle import COMPANION_FILES, FIVE_PARTS, Bundle, mode_named, part_and_mode
from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.onnx_samples import has_cache
from modelkiln.contract.providers import Tuning, check_starts, find_provider
from modelkiln.engine.configs import context_length
from modelkiln.engine.folders import engine_folder
from modelkiln.engine.graphs.folders import GRAPH, LIBRARY, LIBRARY_FOLDER
from modelkiln.engine.graphs.shapes import graph_shapes
from modelkiln.engine.limits import Limits
from modelkiln.engine.parts import graph_files, source_of
from modelkiln.engine.request import NATIVE, ONNXRUNTIME, Request

# The graph keeps its nodes' names, which is all that profiling_detailed asks.
_HONOURED = (
    "onnx_dir",
    "engine_dir",
    "mode",
    "backend",
    "provider",
    "so_library",
    "profiling_detailed",
)
_BOUNDS = ("max_batch_size", "max_input_len")  # of the shapes that a provider compiles for


def choose_graph(source: Path, mode: str | None) -> Path:
    """The graph that a file, a bundle or a folder of ONNX files stands for."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.is_file():
        if not _has_mode(source, mode):
            raise InputError(f"--mode chooses among a bundle's graphs, but {source} is one graph.")
        return source
    bundle = Bundle(source)
    if bundle.graphs or not (parts := bundle.parts):
        return bundle.graph(mode)
    graphs = [path for modes in parts.values() for path in modes.values() if _has_mode(path, mode)]
    if len(graphs) != 1:
        names = ", ".join(path.name for modes in parts.values() for path in modes.values())
        raise InputError(f"{source} has the graphs {names}. Give the path of one of them.")
    return graphs[0]


def find_graph(source: Path, mode: str | None) -> Path | None:
    """None if `source` holds a decoder, or nothing that could be a graph."""
    parts = Bundle(source).parts
    if not source.is_file() and (not parts or FIVE_PARTS[0] in parts):
        return None
    path = choose_graph(source, mode)
    graph = load_model(path, skim=True).graph
    attends = any(node.op_type == "GroupQueryAttention" for node in graph.all_nodes())
    return None if attends or has_cache(graph) else path


def build_graph(graph: Path, request: Request) -> None:
    from modelkiln.contract.operator_library import OperatorLibrary
    from modelkiln.contract.sessions import Session
    from modelkiln.engine.graphs import compiled
    from modelkiln.engine.graphs.inputs import make_feed

    nodes, provider = load_model(graph, skim=True).graph, find_provider(request.provider)
    shapes, bounded = None, provider.bounded and request.so_library is None
    if bounded:
        compiled.refuse_operators(nodes, provider, graph)
        shapes = graph_shapes(nodes, _limits(request))
    _refuse_decoder_settings(graph, request, _BOUNDS if shapes else ())
    check_starts(provider)
    files = graph_files(graph)
    bundle = request.onnx_dir if request.onnx_dir.is_dir() else None
    source = _source(bundle, graph, list(files.values()))
    library = None if request.so_library is None else OperatorLibrary.load(request.so_library)
    with engine_folder(request) as staged, progress.stage("Building the engine"):
        tuning = Tuning()
        if library is None:
            tuning = compiled.staged_tuning(staged.path, provider, shapes or {})
        session = Session(graph, library, provider=request.provider, tuning=tuning)
        compiled.warn_of_the_cpu(session)
        if bounded and shapes is None:
            feed = make_feed(nodes, {}, {})
            session.run(None, feed)
            sizes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            progress.note(f"No limit bounds the graph's open axes, so it is compiled for {sizes}.")
        progress.note(f"{graph} is no decoder, so its engine is for `modelkiln exec`.")
        staged.copy({f"{GRAPH}/{name}": file for name, file in files.items()})
        staged.copy({name: bundle / name for name in COMPANION_FILES} if bundle else {})
        staged.source = source
        staged.options = {
            "mode": mode_named(part_and_mode(graph)[1]),
            "backend": ONNXRUNTIME,
            GRAPH: f"{GRAPH}/{graph.name}",
            **compiled.record(session, tuning, bounded=shapes is not None),
        }
        if library is not None and session.whole is None:
            progress.note(session.summary())
            entry = library.copy_to(staged.path / LIBRARY_FOLDER)
            staged.options[LIBRARY] = f"{LIBRARY_FOLDER}/{entry}"
        elif library is not None:
            progress.note("The engine leaves the library out.")


def _has_mode(graph: Path, mode: str | None) -> bool:
    return mode is None or mode_named(mode) == mode_named(part_and_mode(graph)[1])


def _limits(request: Request) -> Limits:
    positions = context_length(request.onnx_dir) if request.onnx_dir.is_dir() else None
    tokens = request.max_input_len
    return replace(request, max_kv_cache_capacity=tokens).limits(positions)


def _refuse_decoder_settings(graph: Path, request: Request, honoured: tuple[str, ...]) -> None:
    cause = f"{graph} has no KV cache, so it is no decoder"
    if request.backend == NATIVE:
        raise UnsupportedError(f"{cause}, and the native back end runs only those. Leave it out.")
    for field in fields(request):
        given = getattr(request, field.name) != field.default
        if given and field.name not in (*_HONOURED, *honoured):
            raise InputError(f"{cause}, and {field.name} does not apply to it. Leave it out.")


def _source(bundle: Path | None, graph: Path, files: list[Path]) -> dict[str, object]:
    if bundle is None or (manifest := Bundle(bundle).manifest) is None:
        return source_of(graph, None)
    names = {file.relative_to(bundle).as_posix() for file in files} | set(COMPANION_FILES)
    for name in sorted(names & manifest.files.keys()):
        manifest.check_content(bundle, name)
    return source_of(graph, manifest)
