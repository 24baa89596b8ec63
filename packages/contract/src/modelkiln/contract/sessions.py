"""Running a graph in onnxruntime, and in an operator library where that has a function.

It needs the `onnx` extra and onnxruntime.
"""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.contract.cpu import thread_count
from modelkiln.contract.errors import RunnerError, UnsupportedError
from modelkiln.contract.onnx_files import data_files, load_model, outline
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.operator_models import expose_functions, serialized
from modelkiln.contract.operator_placement import all_delegated, refuse_unknown, summarised
from modelkiln.contract.operator_plan import Placed, Plan
from modelkiln.contract.operator_run import DividedRun
from modelkiln.contract.operator_steps import Divided, run_session
from modelkiln.contract.providers import (
    CPU,
    FATAL,
    Tuning,
    check_starts,
    find_provider,
    runtime,
    short_name,
)
from modelkiln.contract.textfiles import utf8_path

_SPINNING = "session.intra_op.allow_spinning"
# TensorRT is handed the graph as one message of at most 2 GB. A weight stays out of that only until
# a Transpose or a Cast, which may double it, is folded into it.
_MOST_FOLDED = 10**9


class Session:
    """Like onnxruntime's InferenceSession. Threads may share it.

    An `ir.Model` may have its nodes sorted and its local functions inlined. `configure` is given
    the options of each onnxruntime session. `quiet` is for a part of a graph, in which a library
    may well find nothing. `name` stands for the graph in messages. `tuning` is for a graph that
    stays whole.
    """

    def __init__(
        self,
        graph: str | os.PathLike[str] | ir.Model | bytes,
        library: OperatorLibrary | None = None,
        threads: int | None = None,
        provider: str | None = None,
        configure: Callable[[Any], None] | None = None,
        *,
        quiet: bool = False,
        name: str | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self.choice, self.threads = find_provider(provider), thread_count(threads)
        self.provider = str(self.choice)
        # For each provider, how many nodes of each operator it took. Empty on the CPU provider.
        self.shares: dict[str, Counter[str]] = {}
        self._graph = graph if isinstance(graph, ir.Model | bytes) else Path(graph)
        self._name = name or (str(self._graph) if isinstance(self._graph, Path) else "the graph")
        self._library, self._configure = library, configure
        self._plan: Plan | None = None
        self._divided: DividedRun | None = None
        self._folder = ""
        self.whole: Any = None  # the one InferenceSession, if no node runs in a library
        if library is not None:
            self._divide(self._model(), library)
        if self._divided is None:
            self.whole = self._open_whole(tuning or Tuning())
            if library is not None and not quiet:
                progress.warn(self.summary())
        if self.shares and self.choice.name not in self.shares:
            kinds = sum(self.shares.values(), Counter()).most_common(5)
            raise UnsupportedError(
                f"{self.provider} takes no node of {self._name}, which has "
                f"{', '.join(kind for kind, _ in kinds)}. Choose the provider "
                f"{short_name(next(iter(self.shares)))}."
            )

    @cached_property
    def placement(self) -> list[Placed]:
        if self._plan is not None:
            return self._plan.placement
        return all_delegated(self._model(skim=True))

    @property
    def segments(self) -> int:
        """How many onnxruntime sessions one run goes through."""
        return self._divided.segments if self._divided else 1

    def summary(self) -> str:
        return summarised(self.placement, self._name, self._library)

    def get_inputs(self) -> list[Any]:
        return list((self._divided or self.whole).get_inputs())

    def get_outputs(self) -> list[Any]:
        return list((self._divided or self.whole).get_outputs())

    def run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        seconds: dict[str, float] | None = None,
    ) -> list[Any]:
        """The outputs `names`, or all. The time of each function is added to `seconds`."""
        if self._divided is None:
            return run_session(self.whole, names, feed, run_options)
        return self._divided.run(names, feed, run_options, seconds)

    def _model(self, *, skim: bool = False) -> ir.Model:
        if isinstance(self._graph, bytes):
            return ir.serde.deserialize_model(onnx.ModelProto.FromString(self._graph))
        return load_model(self._graph, skim=skim) if isinstance(self._graph, Path) else self._graph

    def _divide(self, model: ir.Model, library: OperatorLibrary) -> None:
        expose_functions(model, library)
        try:
            model.graph.sort()
            inferred = onnx.shape_inference.infer_shapes(outline(model)[0])
        except (ValueError, onnx.shape_inference.InferenceError) as error:
            raise UnsupportedError(f"{self._name} is not a valid graph: {error}") from error
        self._plan = plan = Plan(inferred, library)
        refuse_unknown(plan.placement, model, self._name, library)
        if not any(task.operator for task in plan.tasks):
            return
        whole, self._folder = serialized(model)
        steps, constants = Divided(whole, plan, self._folder, self._open_segment).steps()
        self._divided = DividedRun(self._name, model.graph, inferred.graph, steps, constants)

    def _open_whole(self, tuning: Tuning) -> Any:
        source = self._graph
        if isinstance(source, ir.Model):
            whole, self._folder = serialized(source)
            source = whole.SerializeToString()
        options = self._options()
        if self.choice.bounded and isinstance(source, Path):
            stored = sum(file.stat().st_size for file in data_files(source) if file.exists())
            if stored > _MOST_FOLDED:
                key = "optimization.disable_specified_optimizers"
                options.add_session_config_entry(key, "ConstantFolding")
        try:
            return self._open(source, options, tuning)
        except UnsupportedError:
            model = self._model(skim=True)  # says what is wrong with a damaged file
            refuse_unknown(self.placement, model, self._name, self._library)
            raise

    def _open_segment(self, model: bytes, arrays: Mapping[str, Any]) -> Any:
        options = self._options()
        # Each segment has its own threads and arena, which must be idle while the others run.
        options.enable_cpu_mem_arena = False
        try:
            options.get_session_config_entry(_SPINNING)
        except RuntimeError:  # `configure` has not set it; onnxruntime warns of a second setting
            options.add_session_config_entry(_SPINNING, "0")
        values = [runtime().OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        if values:
            options.add_external_initializers(list(arrays), values)
        session = self._open(model, options, Tuning())
        session.modelkiln_initializers = values  # they must outlive the session
        return session

    def _options(self) -> Any:
        options = runtime().SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, FATAL
        if self.provider != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self._folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, utf8_path(self._folder))
        if self._configure is not None:
            self._configure(options)
        return options

    def _open(self, source: Path | bytes, options: Any, tuning: Tuning) -> Any:
        module, providers = runtime(), self.choice.chain(self.threads, tuning)
        model = utf8_path(source) if isinstance(source, Path) else source
        try:
            session = module.InferenceSession(model, options, providers, enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no other base
            check_starts(self.choice)
            raise UnsupportedError(
                f"onnxruntime {module.__version__} cannot load {self._name}: {str(error).strip()}"
            ) from error
        if self.choice.name not in session.get_providers():
            check_starts(self.choice)
            raise RunnerError(f"onnxruntime could not start {self.provider} for {self._name}.")
        for part in session.get_provider_graph_assignment_info() if self.provider != CPU else ():
            kinds = self.shares.setdefault(part.ep_name, Counter())
            kinds.update(node.op_type for node in part.get_nodes())
        return session
