"""A graph cut at its linears, so that it runs a layer at a time and with any weights.

NumPy computes the linears and lookups. onnxruntime computes whatever lies between them.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.contract.onnx_tensors import read_tensor
from modelkiln.contract.onnx_weights import find_weight, input_at
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.sessions import Session
from modelkiln.quantize.blocks import Floats
from modelkiln.quantize.running.sessions import Array
from modelkiln.quantize.sites import Site

State = dict[str, Array]  # of one batch: the values that are still to be read, by name

_SUMS = ("Add", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


@dataclass(frozen=True)
class Program:
    model: ir.Model
    folder: Path  # of its external data
    library: OperatorLibrary | None = None


@dataclass
class Stage:
    """The sites that read one value. The last stage has none."""

    sites: list[Site]
    residual: str | None = None  # what the result of its one linear is added to
    nodes: list[ir.Node] = field(default_factory=list)  # to run first
    live: set[str] = field(default_factory=set)  # the values to keep once they have run
    outputs: list[str] = field(default_factory=list)  # the graph's, that they complete

    @property
    def is_linear(self) -> bool:
        return bool(self.sites) and self.sites[0].is_linear

    @property
    def products(self) -> int:
        """The multiplications for one token."""
        return sum(site.matrix.rows * site.matrix.columns for site in self.sites if site.is_linear)

    def rows(self, state: State) -> Floats:
        """The linears' input, as [tokens, columns]."""
        site = self.sites[0]
        return _operand(site, state).reshape(-1, site.matrix.columns)

    def apply(self, state: State, weights: Sequence[Floats]) -> State:
        """`state` and the sites' results, for weights [outputs, inputs]."""
        pairs = zip(self.sites, weights, strict=True)
        return state | {name(site.node.outputs[0]): result(site, state, w) for site, w in pairs}


def name(value: ir.Value | None) -> str:
    return "" if value is None else value.name or ""


def result(site: Site, state: State, weights: Floats) -> Array:
    node = site.node
    if not site.is_linear:
        return weights[state[name(node.inputs[1])]].astype(site.dtype.numpy(), copy=False)
    inputs = _operand(site, state)
    product = inputs.reshape(-1, weights.shape[1]) @ weights.T
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1.0:
        product *= alpha
    if (addend := input_at(node, 2)) is not None:
        product += node.attributes.get_float("beta", 1.0) * state[name(addend)]
    return product.reshape(*inputs.shape[:-1], len(weights)).astype(site.dtype.numpy(), copy=False)


def _operand(site: Site, state: State) -> Floats:
    inputs = state[name(site.node.inputs[0])].astype(np.float32, copy=False)
    return inputs.T if site.node.attributes.get_int("transA", 0) else inputs


def cut(graph: ir.Graph, sites: Iterable[Site], outputs: Sequence[ir.Value]) -> list[Stage]:
    """Outputs are made as early and all else as late as can be, so that few values are kept."""
    groups: dict[object, list[Site]] = {}
    for site in sites:
        node = site.node
        shares = node.op_type == "MatMul" or (node.op_type == "Gemm" and _is_simple(node))
        groups.setdefault(node.inputs[0] if shares else node, []).append(site)
    order = {node: index for index, node in enumerate(graph)}
    waiting = {site.node for group in groups.values() for site in group}
    known = {value for value in graph.inputs if not value.is_initializer()}

    stages, reads, schedule = [], [], _due(graph, groups.values(), outputs)
    for group, due in zip([*groups.values(), []], schedule, strict=True):
        wanted = [value for site in group for value in _arguments(site)]
        residual = _residual(group[0]) if len(group) == 1 and group[0].is_linear else None
        if residual is not None and _ancestors([residual], known) & waiting:
            residual = None
        wanted += [] if residual is None else [residual]
        nodes = sorted(_ancestors(wanted + due, known), key=order.__getitem__)
        read = {value for node in nodes for value in _inputs(node) if value in known}
        # What follows from stored tensors alone is made again wherever it is read.
        for node in nodes:
            if any(value in known for value in _inputs(node)):
                known.update(node.outputs)
        known.update(site.node.outputs[0] for site in group)
        waiting -= {site.node for site in group}
        live = set(map(name, wanted))
        stages.append(Stage(group, name(residual) or None, nodes, live, [*map(name, due)]))
        reads.append(read)

    later: set[str] = set()
    for stage, read in reversed([*zip(stages, reads, strict=True)]):
        stage.live |= later
        later = stage.live | set(map(name, read))
    return stages


def _due(
    graph: ir.Graph, groups: Collection[list[Site]], outputs: Sequence[ir.Value]
) -> list[list[ir.Value]]:
    """For each stage, the outputs whose last site is in the stage before."""
    after = {site.node: index + 1 for index, group in enumerate(groups) for site in group}
    ready: dict[ir.Value, int] = {}
    for node in graph:
        stage = max([after.get(node, 0), *(ready.get(value, 0) for value in _inputs(node))])
        ready.update(dict.fromkeys(node.outputs, stage))
    due: list[list[ir.Value]] = [[] for _ in range(len(groups) + 1)]
    for value in outputs:
        if stage := ready.get(value, 0):  # or else no weight changes it
            due[stage].append(value)
    return due


def _is_simple(gemm: ir.Node) -> bool:
    addend = input_at(gemm, 2)
    return not gemm.attributes.get_int("transA", 0) and (
        addend is None or bool(find_weight(addend))
    )


def _arguments(site: Site) -> list[ir.Value]:
    places = (0, 2) if site.is_linear else (1,)
    return [value for index in places if (value := input_at(site.node, index)) is not None]


def _residual(site: Site) -> ir.Value | None:
    """The computed value that the site's result, perhaps after a bias, is added to."""
    if site.node.attributes.get_float("alpha", 1.0) != 1.0:
        return None
    value = site.node.outputs[0]
    while len(value.uses()) == 1:
        ((node, index),) = value.uses()
        if node.op_type not in _SUMS or index > 1 or node.graph is not site.node.graph:
            break
        if find_weight(other := node.inputs[1 - index]) is None:
            return other
        if node.op_type != "Add":
            break
        value = node.outputs[0]
    return None


def _inputs(node: ir.Node) -> Iterator[ir.Value]:
    """With those that its subgraphs take from the graph around it."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph()
            inner = (value for step in graph for value in _inputs(step))
            yield from (value for value in inner if value.graph is not graph)


def _ancestors(values: Iterable[ir.Value], known: set[ir.Value]) -> set[ir.Node]:
    pending, found = list(values), set[ir.Node]()
    while pending:
        value = pending.pop()
        if value not in known and (node := value.producer()) is not None and node not in found:
            found.add(node)
            pending += _inputs(node)
    return found


class Between:
    """Takes a state from just after the stage before to just before `stage`, on one thread."""

    def __init__(self, program: Program, stage: Stage) -> None:
        self._program, self._stage = program, stage
        self._kept = stage.live.union(stage.outputs)
        self._session: Session | None = None

    def __call__(self, state: State) -> State:
        stage = self._stage
        made = {name(value) for node in stage.nodes for value in node.outputs}
        made |= self._stored(state)
        if wanted := sorted(made & self._kept):
            read = {name(value) for node in stage.nodes for value in _inputs(node)}
            feed = {key: state[key] for key in (read - made) & state.keys()}
            self._session = self._session or self._open(feed, wanted)
            state = state | dict(zip(wanted, self._session.run(wanted, feed), strict=True))
        return {key: value for key, value in state.items() if key in self._kept}

    def _stored(self, state: State) -> set[str]:
        """The initializers that the stage's sites read themselves, such as a Gemm's bias."""
        arguments = (value for site in self._stage.sites for value in _arguments(site))
        return {name(value) for value in arguments if value.is_initializer()} - state.keys()

    def _open(self, feed: State, wanted: list[str]) -> Session:
        initializers, nodes = self._program.model.graph.initializers, self._stage.nodes
        read = {name(value) for node in nodes for value in _inputs(node)} | set(wanted)
        stored = {
            key: initializers[key].const_value for key in read - {*feed} if key in initializers
        }
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in nodes],
            "stage",
            [_declared(key, array) for key, array in feed.items()],
            [onnx.ValueInfoProto(name=key) for key in wanted],
            [onnx.numpy_helper.from_array(read_tensor(t), key) for key, t in stored.items() if t],
        )
        opsets = [
            onnx.helper.make_opsetid(*pair) for pair in self._program.model.opset_imports.items()
        ]
        model = onnx.helper.make_model(
            graph, opset_imports=opsets, ir_version=self._program.model.ir_version
        )
        piece = ir.serde.deserialize_model(model)
        ir.external_data.set_base_dir(piece.graph, self._program.folder)  # for nodes' own tensors
        return Session(piece, self._program.library, threads=1, configure=_configure, quiet=True)


def _configure(options: Any) -> None:
    options.enable_cpu_mem_arena = False  # a result would keep its whole arena alive


def _declared(key: str, array: Array) -> onnx.ValueInfoProto:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(key, dtype, None)
