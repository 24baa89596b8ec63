"""Giving each matrix its format, from the mode, the options and the overrides."""

import re
from collections.abc import Iterable

import onnx_ir as ir

from modelkiln.quantize import bnb4
from modelkiln.quantize.blocks import BLOCK
from modelkiln.quantize.modes import BLOCKS, BNB4, DYNAMIC, MODES, OVERRIDES, Mode
from modelkiln.quantize.overrides import OVERRIDDEN, check_pattern, override_of
from modelkiln.quantize.settings import Settings
from modelkiln.quantize.sites import Site, Survey, Tables, survey

# With one of these, q8 stores uint8, as transformers.js's script did.
_UNSIGNED = {"Conv", "Attention", "GroupQueryAttention", "MultiHeadAttention"}
_ANGLES = re.compile(r"(?<![a-z])(cos|sin)(?![a-z])|rotary|freq", re.IGNORECASE)


def choose_formats(graph: ir.Graph, settings: Settings, tables: Tables) -> Survey:
    """The sites to rewrite. A weight that is to be stored as float16 is in `halved` instead."""
    base = MODES[settings.mode]
    if base.scheme is None and not settings.overrides:
        return Survey()
    found = _survey(graph, settings, tables)
    signed = prefers_signed(graph)
    for matrix, sites in found.readers().items():
        name = override_of(settings.overrides, (site.node for site in sites))
        mode = base if name is None else OVERRIDES[name]
        if mode.scheme is None or not _can_take(sites[0], mode):
            found.sites = [site for site in found.sites if site.matrix is not matrix]
            if name is not None:
                found.passed_over[matrix.weight.source] = OVERRIDDEN
            if name == "fp16" and not base.half:
                found.halved.append(matrix.weight)
            continue
        if name is not None or mode.scheme == DYNAMIC:
            matrix.bits, matrix.pinned = mode.bits or matrix.bits, name is not None
        matrix.scheme = mode.scheme
        if mode.scheme == BNB4 and (matrix.bits == 8 or _is_table(sites)):
            matrix.scheme = BLOCKS  # MatMulBnb4 has no lookup, and no other width
        matrix.block = settings.block_size or (bnb4.BLOCK if matrix.scheme == BNB4 else BLOCK)
        matrix.symmetric = settings.is_symmetric is not False
        matrix.nf4 = settings.quant_type != 0
        matrix.signed = signed if mode.signed is None else mode.signed
        matrix.per_channel = bool(settings.per_channel)
        matrix.reduced = bool(settings.reduce_range)
    found.heads = [site for site in found.heads if site in found.sites]
    return found


def prefers_signed(graph: ir.Graph) -> bool:
    return _UNSIGNED.isdisjoint(node.op_type for node in graph.all_nodes())


def check_overrides(graphs: Iterable[ir.Graph], settings: Settings) -> None:
    """Refuse a pattern that would change nothing in any of `graphs`."""
    if not settings.overrides:
        return
    graphs = list(graphs)
    every = [node for graph in graphs for node in graph.all_nodes()]
    sites = [site for graph in graphs for site in _survey(graph, settings, Tables()).sites]
    for pattern, name in settings.overrides:
        able = [site.node for site in sites if _can_take(site, OVERRIDES[name])]
        check_pattern(pattern, name, every if name == "fp32" else able, every)


def _survey(graph: ir.Graph, settings: Settings, tables: Tables) -> Survey:
    base = MODES[settings.mode]

    def wanted(site: Site) -> bool:
        if override_of(settings.overrides, [site.node]) is not None:
            return True
        return base.scheme == DYNAMIC and not _ANGLES.search(site.matrix.name)

    bits, blocked = base.bits or 8, settings.op_block_list
    convolutions = base.scheme == DYNAMIC or bool(settings.overrides)
    return survey(graph, bits, settings.head_bits, blocked, tables, wanted, convolutions)


def _can_take(site: Site, mode: Mode) -> bool:
    return site.node.op_type != "Conv" or mode.scheme in (DYNAMIC, None)


def _is_table(sites: list[Site]) -> bool:
    return sites[0].matrix.tied or not all(site.is_linear for site in sites)
