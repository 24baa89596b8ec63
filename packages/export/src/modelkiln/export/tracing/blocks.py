"""A module's repeated blocks, and what each returns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

# Gets a module's name and the first tensor that it returned. Returns one to use instead, or None.
Watcher = Callable[[str, torch.Tensor], torch.Tensor | None]


def repeated_blocks(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The numbered children with weights whose class repeats among their siblings."""
    blocks: dict[str, torch.nn.Module] = {}
    for scope, parent in module.named_modules():
        numbered = {
            f"{scope}.{name}".lstrip("."): child
            for name, child in parent.named_children()
            if name.isdigit() and next(child.parameters(), None) is not None
        }
        classes = Counter(map(type, numbered.values()))
        blocks |= {name: child for name, child in numbered.items() if classes[type(child)] > 1}
    return blocks


@contextmanager
def watching(modules: Mapping[str, torch.nn.Module], watcher: Watcher) -> Iterator[None]:
    def hook(name: str, _module: torch.nn.Module, _inputs: object, output: Any) -> Any:
        leaves, structure = pytree.tree_flatten(output)
        first = next((at for at, leaf in enumerate(leaves) if torch.is_tensor(leaf)), None)
        if first is None or (replacement := watcher(name, leaves[first])) is None:
            return None
        leaves[first] = replacement
        return pytree.tree_unflatten(leaves, structure)

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


def block_shapes(module: torch.nn.Module, run: Callable[[], object]) -> dict[str, tuple[int, ...]]:
    """The shape of each block's output. A block that `run` calls twice has no one output."""
    calls: defaultdict[str, list[tuple[int, ...]]] = defaultdict(list)
    with watching(repeated_blocks(module), lambda name, out: calls[name].append(tuple(out.shape))):
        run()
    return {name: shapes[0] for name, shapes in calls.items() if len(shapes) == 1}
