"""Finding the nodes to quantize: linears, token embeddings, and among the linears the head."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from modelkiln.contract.onnx_weights import MODULE_KEY, ROWS_KEY, Weight, find_weight, input_at
from modelkiln.quantize.blocks import Matrix

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_COMPUTE_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_WEIGHT_INPUT = {"MatMul": 1, "Gemm": 1, "Gather": 0, "Conv": 1}
_KEEP_IDS = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_OTHER_TABLES = re.compile(r"pos|wpe|type|segment|bias", re.IGNORECASE)  # in a module's own name

BLOCKED = "on the operator block list"


@dataclass(frozen=True, eq=False)
class Site:
    """A node that reads a matrix. Nodes that share a weight share the `Matrix`."""

    node: ir.Node
    matrix: Matrix
    dtype: ir.DataType  # what the node computes in

    @property
    def is_linear(self) -> bool:
        return self.node.op_type != "Gather"

    @property
    def module(self) -> str:
        metadata = self.node.metadata_props
        name = metadata.get(MODULE_KEY) or self.matrix.name
        return f"{name}[{metadata[ROWS_KEY]}]" if ROWS_KEY in metadata else name


@dataclass(frozen=True)
class Tables:
    """The token tables of a model in several parts."""

    vocabularies: tuple[int, ...] = ()
    tied: tuple[tuple[int, int], ...] = ()  # the shapes of those that are another part's head
    first: Matrix | None = None


@dataclass
class Survey:
    sites: list[Site] = field(default_factory=list)
    heads: list[Site] = field(default_factory=list)
    passed_over: dict[ir.Value, str] = field(default_factory=dict)  # stored tensor: reason
    halved: list[Weight] = field(default_factory=list)  # to be stored as float16, and not rounded

    @property
    def matrices(self) -> list[Matrix]:
        return list(self.readers())

    def readers(self) -> dict[Matrix, list[Site]]:
        found: dict[Matrix, list[Site]] = {}
        for site in self.sites:
            found.setdefault(site.matrix, []).append(site)
        return found


def survey(
    graph: ir.Graph,
    bits: int = 8,
    head_bits: int = 8,
    block_list: Collection[str] = (),
    tables: Tables | None = None,
    other_tables: Callable[[Site], bool] = lambda _site: False,
    convolutions: bool = False,
) -> Survey:
    """`other_tables` says which lookups to take beside those of tokens."""
    found, tables = Survey(), tables or Tables()
    matrices: dict[tuple[ir.Value, tuple[int, ...], bool, bool], Matrix] = {}
    for node in graph.all_nodes():
        if node.domain or node.op_type not in _WEIGHT_INPUT:
            continue
        if (convolves := node.op_type == "Conv") and not convolutions:
            continue
        value = input_at(node, _WEIGHT_INPUT[node.op_type])
        if value is None or (weight := find_weight(value)) is None:
            continue
        dtype, kernel = seen_type(value, weight), weight.shape if convolves else ()
        if kernel:
            weight = replace(weight, shape=(kernel[0], math.prod(kernel[1:])))
        if node.op_type == "Gather" and (not dtype.is_floating_point() or holds_scales(node)):
            continue
        if reason := BLOCKED if node.op_type in block_list else _obstacle(node, weight, dtype):
            found.passed_over[weight.source] = reason
            continue
        if node.op_type in ("MatMul", "Gemm") and not node.attributes.get_int("transB", 0):
            weight = replace(weight, transposed=not weight.transposed)
        key = (weight.source, weight.shape, weight.transposed, convolves)
        if key not in matrices:
            matrices[key] = Matrix(weight, bits, kernel=kernel)
        found.sites.append(Site(node, matrices[key], dtype))

    # Other tables, such as rotary angles and learned positions, are small and need their precision.
    multiplied = {site.matrix for site in found.sites if site.is_linear}
    for site in list(found.sites):
        if not (site.matrix in multiplied or _looks_up_tokens(site.node) or other_tables(site)):
            found.sites.remove(site)
            found.passed_over[site.matrix.weight.source] = "a table that input_ids does not index"

    found.heads = _heads(graph, found.sites, tables)
    for site in found.sites:
        if site in found.heads or not site.is_linear:
            site.matrix.tied = site.matrix.shape in tables.tied
        if site in found.heads or site.matrix.tied:
            site.matrix.bits = head_bits
    return found


def seen_type(value: ir.Value, weight: Weight) -> ir.DataType:
    """The type that `weight` has by the time that it is `value`."""
    while (node := value.producer()) is not None and value is not weight.source:
        if node.op_type == "Cast":
            return ir.DataType(node.attributes["to"].as_int())
        assert node.inputs[0] is not None
        value = node.inputs[0]
    return weight.tensor.dtype


def holds_scales(gather: ir.Node) -> bool:
    """Whether `gather` reads the scales of a quantized table: its codes have the same indices."""
    table, ids = find_weight(gather.inputs[0]), gather.inputs[1]
    if table is None or ids is None:
        return False
    others = (find_weight(node.inputs[0]) for node in ids.consumers() if node.op_type == "Gather")
    return any(
        codes.tensor.dtype == ir.DataType.UINT8 and codes.shape[:-1] == table.shape
        for codes in filter(None, others)
    )


def _obstacle(node: ir.Node, weight: Weight, dtype: ir.DataType) -> str | None:
    if dtype not in _COMPUTE_TYPES:
        return f"used as {dtype.name.lower()}, which the quantized operators do not take"
    if len(weight.shape) != 2 or 0 in weight.shape:
        return "not a matrix"
    if weight.source.is_graph_input():
        return "also an input of the graph, so a caller may replace it"
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) not in (0, -2):
        return "gathered by column"
    return None


def _looks_up_tokens(gather: ir.Node) -> bool:
    ids = gather.inputs[1]
    while ids is not None and (node := ids.producer()) is not None and node.op_type in _KEEP_IDS:
        ids = node.inputs[0]
    module = gather.metadata_props.get(MODULE_KEY, "").rpartition(".")[2]
    named = bool(module) and not _OTHER_TABLES.search(module)
    return named or (ids is not None and ids.name == "input_ids")


def _heads(graph: ir.Graph, sites: list[Site], tables: Tables) -> list[Site]:
    """The linears that feed no other, and give a score for each token or the `logits` output."""
    linears = {site.node: site for site in sites if site.is_linear}
    vocabularies = {site.matrix.rows for site in sites if not site.is_linear}
    vocabularies.update(tables.vocabularies)
    inner = _nearest((node.inputs[0] for node in linears), linears)
    last = _nearest(graph.outputs, linears) - inner
    scoring = _nearest((value for value in graph.outputs if value.name == "logits"), linears)
    return [
        site
        for node, site in linears.items()
        if node in last and (node in scoring or site.matrix.rows in vocabularies)
    ]


def _nearest(values: Iterable[ir.Value | None], linears: dict[ir.Node, Site]) -> set[ir.Node]:
    """The linears whose results reach `values` without passing through another."""
    pending, seen = list(values), set[ir.Node]()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node not in linears:
            pending += node.inputs
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    pending.extend(attribute.as_graph().outputs)
    return seen & linears.keys()
