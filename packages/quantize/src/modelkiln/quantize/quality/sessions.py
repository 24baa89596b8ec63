"""Running a graph in onnxruntime, perhaps with some of its inner values as further outputs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy.typing as npt
import onnx_ir as ir

from modelkiln.contract import UnsupportedError
from modelkiln.quantize.source import open_part

Array = npt.NDArray[Any]
Feed = dict[str, Array]

_SILENT = 4


def runtime(purpose: str) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UnsupportedError(
            f"{purpose} needs onnxruntime. Install it: pip install onnxruntime."
        ) from None
    return onnxruntime


class Session:
    """`exposed` names inner values to offer as outputs. That can stop nodes from being fused."""

    def __init__(
        self,
        graph: Path,
        threads: int,
        exposed: Iterable[str] = (),
        libraries: Sequence[Path] = (),
    ) -> None:
        self.path, self.model = graph, open_part(graph).model
        self.inputs = {v.name or "": v for v in self.model.graph.inputs if not v.is_initializer()}
        self.outputs = [value.name or "" for value in self.model.graph.outputs]
        wanted = set(exposed) - set(self.outputs)
        inner = [v for node in self.model.graph for v in node.outputs if v.name in wanted]
        self.model.graph.outputs.extend(inner)
        onnxruntime = runtime("Running the model")
        options, self._quiet = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = self._quiet.log_severity_level = _SILENT
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(graph.parent)
        )
        loaded = ir.serde.serialize_model(self.model).SerializeToString() if inner else graph
        try:
            self._session = onnxruntime.InferenceSession(
                loaded, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise UnsupportedError(
                f"onnxruntime cannot load {graph.name}: {_cause(error)}"
            ) from error

    def run(self, names: Sequence[str], feed: Mapping[str, Array]) -> Feed:
        try:
            results = self._session.run(list(names), dict(feed), self._quiet)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise UnsupportedError(
                f"onnxruntime cannot run {self.path.name} on {shapes[:200]}: {_cause(error)}"
            ) from error
        return dict(zip(names, results, strict=True))


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rpartition("Status Message: ")[2]
