"""A module seen as a graph is: named tensors in, named tensors out."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from modelkiln.contract import InputError, UnsupportedError

Tensors = dict[str, torch.Tensor]

INNER = "module"  # `FlatModule`'s attribute, and so the start of every name that torch reports


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Takes the tensors of `example_inputs` in order. Whatever else they hold is a constant."""

    def __init__(self, module: torch.nn.Module, example_inputs: object) -> None:
        super().__init__()
        for name, part in module.named_modules():
            if isinstance(part, torch.jit.ScriptModule):
                raise UnsupportedError(
                    f"{name or 'The module'} is TorchScript, which torch.export does not take. "
                    "Pass the module that it was scripted or traced from."
                )
        self.add_module(INNER, module)
        positional, keywords = _arguments(module, example_inputs)
        self._by_position = len(positional)
        self._leaves, self._structure = _flatten(positional | keywords)
        self.examples: Tensors = _tensors(self._leaves)
        if not self.examples:
            raise InputError("example_inputs holds no torch tensor, so the graph has no input.")

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(dict(zip(self.examples, tensors, strict=True))).values())

    def evaluate(self, inputs: Tensors) -> Tensors:
        """The outputs by their own names. The inputs are copied, as a module may write to them."""
        with torch.no_grad():
            return self._call({name: tensor.clone() for name, tensor in inputs.items()})

    def _call(self, inputs: Tensors) -> Tensors:
        leaves = list((self._leaves | inputs).values())
        arguments = list(pytree.tree_unflatten(leaves, self._structure).items())
        positional = [value for _, value in arguments[: self._by_position]]
        result = getattr(self, INNER)(*positional, **dict(arguments[self._by_position :]))
        if isinstance(result, Mapping):
            return _outputs(dict(result))
        if is_dataclass(result):
            return _outputs({field.name: getattr(result, field.name) for field in fields(result)})
        return _outputs(result._asdict() if hasattr(result, "_fields") else {"output": result})


def _arguments(module: torch.nn.Module, given: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those passed by position and those passed by keyword, each under its parameter's name."""
    if isinstance(given, torch.Tensor):
        given = (given,)
    if not isinstance(given, Mapping | tuple | list):
        raise InputError(
            "A module needs example_inputs: a tensor, a tuple of its arguments or a dict of its "
            f"keyword arguments, not {type(given).__name__}."
        )
    signature = inspect.signature(module.forward)
    try:
        if isinstance(given, Mapping):
            signature.bind(**given)
            return {}, dict(given)
        bound = signature.bind(*given)
    except TypeError as error:
        raise InputError(
            f"example_inputs does not fit {type(module).__name__}.forward: {error}. "
            f"It takes {', '.join(signature.parameters) or 'nothing'}."
        ) from None
    positional: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            positional |= {f"{name}.{index}": item for index, item in enumerate(value)}
        else:
            positional[name] = value
    return positional, {}


def _flatten(tree: object) -> tuple[dict[str, Any], Any]:
    """The leaves under names like `boxes.0`, and the structure that puts them together again."""
    leaves, structure = pytree.tree_flatten_with_path(tree)
    names = (".".join(str(key).strip("[].'") for key in path) for path, _ in leaves)
    return dict(zip(names, (leaf for _, leaf in leaves), strict=True)), structure


def _outputs(result: dict[str, Any]) -> Tensors:
    leaves = _flatten(result)[0]
    for name, leaf in leaves.items():
        if leaf is not None and not isinstance(leaf, torch.Tensor):
            raise UnsupportedError(
                f"The module returns {name!r} of type {type(leaf).__name__}, but a graph returns "
                "tensors. Return tensors, or tuples, lists and dicts of them."
            )
    return _tensors(leaves)


def _tensors(leaves: Mapping[str, Any]) -> Tensors:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def name_outputs(outputs: Tensors, given: Sequence[str] | None, inputs: Tensors) -> list[str]:
    if not outputs:
        raise UnsupportedError("The module returns no tensor, so the graph has no output.")
    names = list(outputs) if given is None else [given] if isinstance(given, str) else list(given)
    if len(names) != len(outputs) or not all(name and isinstance(name, str) for name in names):
        raise InputError(
            f"output_names is {names}, but the module returns {len(outputs)}: "
            f"{', '.join(outputs)}. Give one name for each."
        )
    if twice := [name for name in names if names.count(name) > 1 or name in inputs]:
        raise InputError(
            f"{twice[0]!r} names two of the graph's inputs and outputs. "
            "Pass output_names that differ from one another and from the inputs."
        )
    return names


def check_placement(module: torch.nn.Module, examples: Tensors) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers(), *examples.items()):
        if tensor.device.type != "cpu" or tensor.dtype in (torch.float16, torch.bfloat16):
            raise UnsupportedError(
                f"{name} is {tensor.dtype} on {tensor.device}, but tracing takes fp32 on the CPU. "
                "Call .float().cpu() first; `modelkiln quantize --mode fp16` narrows the graph."
            )


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Put `module` in eval mode. Afterwards its modes, attributes and buffers are as before."""
    attributes = [(part, dict(vars(part)), dict(part._buffers)) for part in module.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # On it, which a trace never takes, nn.TransformerEncoder passes nested tensors.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.random.fork_rng(devices=[]):
            module.eval()
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for part, values, own_buffers in attributes:
            for now, before in ((vars(part), values), (part._buffers, own_buffers)):
                now.clear()
                now.update(before)
        for buffer, content in buffers:
            buffer.data.copy_(content)
