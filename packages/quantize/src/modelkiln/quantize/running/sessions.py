"""Running a graph by its values' names, perhaps with some inner ones as further outputs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy.typing as npt

from modelkiln.contract import sessions
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.quantize.opsets import with_opset
from modelkiln.quantize.source import open_part

Array = npt.NDArray[Any]
Feed = dict[str, Array]


class Session:
    """`exposed` names inner values to offer as outputs. That can stop nodes from being fused."""

    def __init__(
        self,
        graph: Path,
        threads: int,
        exposed: Iterable[str] = (),
        library: OperatorLibrary | None = None,
    ) -> None:
        self.path, self.model = graph, open_part(graph).model
        self.inputs = {v.name or "": v for v in self.model.graph.inputs if not v.is_initializer()}
        self.outputs = [value.name or "" for value in self.model.graph.outputs]
        wanted = set(exposed) - set(self.outputs)
        inner = [v for node in self.model.graph for v in node.outputs if v.name in wanted]
        self.model.graph.outputs.extend(inner)
        self._changed, self._threads, self._library = bool(inner), threads, library

    @cached_property
    def _session(self) -> sessions.Session:
        """Opened at the first run, as this loads every weight."""
        graph = self.model if self._changed else self.path
        return sessions.Session(graph, self._library, self._threads, None, _configure, quiet=True)

    def to_edit(self, opset: int) -> "Session":
        """Another session, whose `model` may be changed until its first run."""
        other = Session(self.path, self._threads, (), self._library)
        other.model, other._changed = with_opset(other.model, opset, self.path), True
        return other

    def typed(self, feed: Mapping[str, Array]) -> Feed:
        """The feed of another mode's graph, whose cache may have another type."""
        types = {name: value.dtype for name, value in self.inputs.items()}
        return {
            n: a.astype(t.numpy(), copy=False) if (t := types[n]) else a for n, a in feed.items()
        }

    def run(self, names: Sequence[str], feed: Mapping[str, Array]) -> Feed:
        return dict(zip(names, self._session.run(list(names), feed), strict=True))


def _configure(options: Any) -> None:
    # NumPy works between the runs, and another session may be open.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
