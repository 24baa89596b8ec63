"""Trees of guesses: cutting them, following them, and laying them out as rows."""

from collections.abc import Iterable, Iterator, Sequence

from modelkiln.engine.runners.abi import NONE, ROW
from modelkiln.engine.sequence import Generation
from modelkiln.engine.speculation.drafter import ROOT, Node
from modelkiln.engine.step import Step, slot_of

MAX_TREE_SIZE = 64  # with the root: a row has no more ancestors than this


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))


def rearranged(nodes: list[Node], order: Iterable[int]) -> list[Node]:
    """The nodes at these places, less any whose parent has not come before it."""
    places = {ROOT: ROOT}
    kept: list[Node] = []
    for place in order:
        token, parent, chance = nodes[place]
        if parent in places:
            places[place] = len(kept)
            kept.append(Node(token, places[parent], chance))
    return kept


def likeliest(nodes: list[Node], count: int) -> list[Node]:
    order = sorted(range(len(nodes)), key=lambda place: -nodes[place].chance)
    return rearranged(nodes, order[:count])


def depth_of(nodes: list[Node]) -> int:
    depths = {ROOT: 0}
    for place, node in enumerate(nodes):
        depths[place] = depths.get(node.parent, 0) + 1
    return max(depths.values())


def within(nodes: list[Node], depth: int, vocabulary: int) -> list[Node]:
    """Those that plain decoding could reach."""
    depths = {ROOT: 0}
    for place, node in enumerate(nodes):
        if depths.get(node.parent, depth) < depth and 0 <= node.token < vocabulary:
            depths[place] = depths[node.parent] + 1
    return nodes if len(depths) > len(nodes) else rearranged(nodes, list(depths)[1:])


def trunk_first(nodes: list[Node]) -> list[Node]:
    """The likeliest path then lies in the slots where it belongs, and needs no copy."""
    trunk = [ROOT]
    for place, node in enumerate(nodes):
        if node.parent == trunk[-1]:
            trunk.append(place)
    if len(trunk) > len(nodes):
        return nodes
    return rearranged(nodes, [*trunk[1:], *sorted(set(range(len(nodes))) - set(trunk))])


def follow(nodes: list[Node], first: int, sampled: list[int]) -> Iterator[int]:
    """The places of the right guesses, given the token sampled at the root and at each node."""
    parent, token = ROOT, first
    for place, node in enumerate(nodes):
        if node.parent == parent and node.token == token:
            yield place
            parent, token = place, sampled[place]


def add_tree(step: Step, sequence: Generation, table: int, nodes: list[Node], wants: int) -> None:
    """A row for each node, in the slots after the root's, as plain decoding would run it."""
    length, images = len(sequence.tokens), sequence.images
    adapter = NONE if sequence.adapter is None else sequence.adapter.id
    # For each node: its path's tokens, the run of slots that it sees, and the others that it sees.
    views: dict[int, tuple[tuple[int, ...], int, tuple[int, ...]]] = {ROOT: ((), length, ())}
    for place, (token, parent, _) in enumerate(nodes):
        path, context, ancestors = views[parent]
        path, slot = (*path, token), slot_of(sequence.pages, length + place)
        if context == length + place:
            context += 1
        else:
            ancestors = (*ancestors, slot)
        views[place] = (path, context, ancestors)
        at = length + len(path) - 1
        position = (at if images is None else images.position(at)[0]) + sequence.offset
        seen = (table, context, len(step.indices), len(ancestors))
        step.indices.extend(ancestors)
        given = (token, NONE, NONE, adapter, slot, position, position, position)
        step.rows.append(ROW.pack(*given, *seen, wants, len(step.samplers)))
        step.samplers.append(sequence.sampler_after(path, step.indices))
