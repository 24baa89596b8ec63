"""What each stage depends on, and its work. The stage packages are imported only to do work."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from modelkiln.cli.recipes.graphs import Graph, companions
from modelkiln.cli.recipes.plan import Plan, fixed_sizes
from modelkiln.cli.recipes.store import Findings, Step, Work
from modelkiln.cli.recipes.targets import FIX_GPU_BUFFERS, MERGE, SLIM
from modelkiln.contract import Bundle
from modelkiln.contract.bundle import UNQUANTIZED
from modelkiln.contract.manifest import Manifest, hash_file, hash_json, list_files
from modelkiln.export import export, passes
from modelkiln.export.checkpoint import locate


@dataclass(frozen=True)
class Task:
    depends_on: object  # JSON. The work is done again when this changes
    work: Work


def exporting(plan: Plan) -> Task:
    table = plan.recipe.export
    if table.trace:
        checkpoint = locate(plan.model, table.revision, check=None)
    else:
        checkpoint = locate(plan.model, table.revision)
    options = table.model_dump(include={"dialect", "layout", "trace"}) | fixed_sizes(table)

    def work(result: Path, _spare: Path) -> Findings:
        manifest = Manifest.read(export(checkpoint, result, **options).path)
        return Findings(record={"source": manifest.source, "options": manifest.options})

    return Task([checkpoint.identity, options], work)


def quantizing(plan: Plan, graph: Graph, mode: str, exported: Step) -> Task:
    settings = plan.quantizing(plan.part(graph.part).quantize, mode)

    def work(result: Path, source: Path) -> Findings:
        from modelkiln.quantize.pipeline import run

        # The other parts show whether an embedding is tied to a head. They are given as they were
        # exported, so that their own settings have no bearing on this one.
        graph.link(source)
        for part in Bundle(exported.folder).parts.keys() - {graph.part}:
            Graph(part, UNQUANTIZED, exported).link(source)
        exported.link(companions(exported), source)
        outcome = run(source, result, settings, [graph.part]).parts[graph.part]
        return Findings(list(outcome.lines()), outcome.record)

    # The number of threads changes no byte of the result.
    chosen = asdict(settings) | {"threads": None}
    chosen |= {key: _content(path) for key, path in chosen.items() if isinstance(path, Path)}
    return Task([graph.files, exported.hashes, chosen], work)


def _slimming(plan: Plan, graph: Graph) -> Task:
    table = plan.part(graph.part).slim
    if not table.compare:  # the part may have inherited settings of the comparison
        table = table.model_copy(update={"inputs": None, "shape": {}, "tolerance": None})
    inputs = plan.path(table.inputs) if table.inputs else None
    return _in_place(
        graph,
        table.model_dump() | {"inputs": _content(inputs), "onnxslim": version("onnxslim")},
        lambda path: passes.slim(
            path,
            inputs=inputs,
            shapes=table.shape,
            skip=table.skip,
            tolerance=table.tolerance,
            compare=table.compare,
        ),
    )


def _fixing(plan: Plan, graph: Graph) -> Task:
    limits = plan.part(graph.part).fix_gpu_buffers.model_dump()
    return _in_place(graph, limits, lambda path: passes.fix_gpu_buffers(path, **limits))


def _merging(plan: Plan, graph: Graph) -> Task:
    options = plan.part(graph.part).merge.model_dump()
    return _in_place(graph, options, lambda path: passes.merge(path, **options))


def _in_place(graph: Graph, settings: object, run: Callable[[Path], passes.Report]) -> Task:
    """A pass replaces files and never writes into one, so it can work on links to its input."""

    def work(result: Path, _spare: Path) -> Findings:
        report = run(graph.link(result))
        return Findings([*(report.changes or ["Nothing to change."]), *report.notes])

    return Task([graph.files, settings], work)


def _content(file: Path | None) -> str | None:
    if file is not None and file.is_dir():
        return hash_json({name: hash_file(file / name) for name in list_files(file)})
    return None if file is None else hash_file(file)


# The stages that make one graph of another under the same name.
PASSES: dict[str, Callable[[Plan, Graph], Task]] = {
    SLIM: _slimming,
    FIX_GPU_BUFFERS: _fixing,
    MERGE: _merging,
}
