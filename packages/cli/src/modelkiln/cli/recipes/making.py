"""One run of a recipe: each stage over every graph, and then the bundle."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from modelkiln.cli.recipes import stages
from modelkiln.cli.recipes.assembly import UpToDate, assemble
from modelkiln.cli.recipes.graphs import Graph
from modelkiln.cli.recipes.plan import Plan
from modelkiln.cli.recipes.report import Entry, LeftOut, Report, Status
from modelkiln.cli.recipes.store import Findings, Step, Store, open_store
from modelkiln.cli.recipes.targets import ALL, EXPORT, QUANTIZE, SIZE_LIMIT, STAGES, TARGETS
from modelkiln.contract import Bundle, InputError, LimitError, ModelkilnError, progress
from modelkiln.contract.bundle import UNQUANTIZED, graph_name
from modelkiln.contract.output import staged_folder
from modelkiln.contract.toml_document import suggestion


def make(plan: Plan, target: str = ALL) -> Report:
    """Run the stages up to `target`. Until the last has succeeded, the output stays as it was."""
    if target not in TARGETS:
        raise InputError(f"{target!r} is not a target. {suggestion(target, TARGETS)}")
    wanted = STAGES[: TARGETS.index(target) + 1]
    with open_store(plan.output) as store:
        run = _Run(plan, store, Report(plan.output, target, store.folder))
        # Staging comes first, so that a bad destination is found before any download.
        with suppress(UpToDate), staged_folder(plan.output, "bundle") as staged:
            exported, graphs = run.through(wanted)
            assemble(exported, graphs, staged, Bundle(plan.output))
            run.report.written = True
        if wanted == STAGES:
            store.drop_unused()
    return run.report


class _Run:
    def __init__(self, plan: Plan, store: Store, report: Report) -> None:
        self._plan, self._store, self.report = plan, store, report

    def through(self, wanted: tuple[str, ...]) -> tuple[Step, list[Graph]]:
        exported = self._step(EXPORT, None, None, stages.exporting(self._plan))
        parts = Bundle(exported.folder).parts
        self._plan.check_parts(parts)
        graphs = [Graph(part, UNQUANTIZED, exported) for part in parts]
        graphs = [graph for graph in graphs if not self._skips(EXPORT, graph)]
        if not graphs:
            raise InputError(f"{self._plan.document.path} skips the export of every part.")
        for index, stage in enumerate(wanted[1:], start=1):
            graphs = [new for graph in graphs for new in self._stage(stage, graph, exported)]
            # The later stages too, as they may add a few bytes.
            if index >= STAGES.index(SIZE_LIMIT):
                graphs = list(filter(self._fits, graphs))
        if not graphs:
            raise LimitError(
                "Every graph is over the size limit, so nothing was written. Raise "
                "size-limit.max-size, or choose a smaller mode."
                + "".join(f"\n  {graph}" for graph in self.report.left_out)
            )
        self.report.graphs = graphs
        return exported, graphs

    def _stage(self, stage: str, graph: Graph, exported: Step) -> list[Graph]:
        if self._skips(stage, graph) or stage == SIZE_LIMIT:
            return [graph]
        if stage == QUANTIZE:
            modes = dict.fromkeys(self._plan.part(graph.part).quantize.modes)
            return [self._quantized(graph, mode, exported) for mode in modes]
        task = stages.PASSES[stage](self._plan, graph)
        return [replace(graph, step=self._step(stage, graph.part, graph.mode, task))]

    def _quantized(self, graph: Graph, mode: str, exported: Step) -> Graph:
        if mode == UNQUANTIZED:
            return graph
        task = stages.quantizing(self._plan, graph, mode, exported)
        step = self._step(QUANTIZE, graph.part, mode, task)
        return Graph(graph.part, mode, step, step.findings.record)

    def _skips(self, stage: str, graph: Graph) -> bool:
        if skips := stage in self._plan.part(graph.part).skip:
            self.report.steps.append(Entry(stage, graph.part, graph.mode, "skipped", []))
        return skips

    def _fits(self, graph: Graph) -> bool:
        part = self._plan.part(graph.part)
        limit = part.size_limit.max_size
        if SIZE_LIMIT in part.skip or limit is None or graph.size <= limit:
            return True
        self.report.left_out.append(LeftOut(graph.name, graph.part, graph.mode, graph.size, limit))
        return False

    def _step(self, stage: str, part: str | None, mode: str | None, task: stages.Task) -> Step:
        graph = Path(graph_name(mode, part)).stem if part and mode else None
        title = f"{stage} {graph or self._plan.model}"

        def work(result: Path, spare: Path) -> Findings:
            progress.note(f"[{title}]")
            try:
                return task.work(result, spare)
            except ModelkilnError as error:
                # The folders that the work was given are gone by the time that this is read.
                message = str(error).replace(f"{result}/", "").replace(f"{spare}/", "")
                if " --" in message or "\n--" in message:
                    table = f"parts.{part}.{stage}" if part else stage
                    message += f"\nIn a recipe, such flags are keys of [{table}]."
                raise type(error)(f"{title} failed: {message}") from error

        step, made = self._store.step(f"{stage}-{graph or 'all'}", task.depends_on, work)
        status: Status = "made" if made else "up to date"
        self.report.steps.append(Entry(stage, part, mode, status, step.findings.notes))
        return step
