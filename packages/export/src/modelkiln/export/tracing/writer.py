"""Tracing a module into a bundle's folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.contract import Bundle, InputError, ModelkilnError, progress
from modelkiln.contract.bundle import UNQUANTIZED, graph_name
from modelkiln.contract.manifest import Manifest, hash_file, hash_json
from modelkiln.contract.onnx_bundles import declare_external_data
from modelkiln.contract.onnx_files import save_model
from modelkiln.export.derived import keep_derived
from modelkiln.export.tracing import calling
from modelkiln.export.tracing.axes import Axes, DynamicAxes
from modelkiln.export.tracing.blocks import block_shapes
from modelkiln.export.tracing.calling import FlatModule, Tensors
from modelkiln.export.tracing.capture import capture, rename
from modelkiln.export.tracing.checking import check, pinned, traced_sizes
from modelkiln.export.tracing.cleaning import clean, narrow_weights
from modelkiln.export.tracing.messages import one_line, silenced


def write_traced(
    module: torch.nn.Module,
    folder: Path,
    earlier: Bundle,
    example_inputs: object,
    dynamic_axes: DynamicAxes | None,
    output_names: Sequence[str] | None = None,
    *,
    source: Mapping[str, Any] | None = None,
    stored_as: ir.DataType | None = None,
) -> None:
    """Write the graph, check it against torch, and then write the manifest."""
    flat = FlatModule(module, example_inputs)
    calling.check_placement(module, flat.examples)
    path = folder / graph_name(UNQUANTIZED)
    with calling.evaluating(flat):
        outputs = _first_call(flat)
        names = calling.name_outputs(outputs, output_names, flat.examples)
        outputs = dict(zip(names, outputs.values(), strict=True))
        axes = Axes.checked(dynamic_axes, flat.examples, outputs)
        inputs = _inputs_to_trace(flat, axes)
        blocks = block_shapes(module, lambda: flat.evaluate(inputs))
        with progress.stage("Tracing"):
            captured = capture(flat, inputs, axes)
            with silenced():
                clean(captured.model, f"{calling.INNER}.", blocks, _owners(module))
            rename(captured.model.graph, list(inputs), names, axes)
            if stored_as is not None:
                narrow_weights(captured.model.graph, stored_as)
            save_model(captured.model, path)
        with progress.stage("Checking against torch"):
            checked = check(path, flat, axes, captured.beyond)
    tried = "".join(f"; {name} {sizes}" for name, sizes in checked.sizes.items())
    progress.note(f"The graph is within {checked.difference:.1e} of torch{tried}.")
    trace = {"sizes": axes.sizes, "checked_sizes": checked.sizes}
    if source is None:
        content = [hash_file(file) for file in sorted(path.parent.iterdir())]
        source = {"module": type(module).__qualname__, "content": hash_json(content)}
    options = keep_derived(earlier, folder) | {"dialect": "standard", "trace": trace}
    declare_external_data(folder)
    Manifest.write(folder, "bundle", source=source, options=options)


def _first_call(flat: FlatModule) -> Tensors:
    try:
        return flat.evaluate(flat.examples)
    except ModelkilnError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in flat.examples.items())
        raise InputError(
            f"The model fails in torch on its example inputs, {shapes} "
            f"({one_line(error)}). Pass export() example_inputs that it takes."
        ) from error


def _inputs_to_trace(flat: FlatModule, axes: Axes) -> Tensors:
    inputs = flat.examples
    for name, size in traced_sizes(axes).items():
        inputs = axes.resized(inputs, {name: size})
        try:
            flat.evaluate(inputs)
        except Exception as error:
            raise pinned(axes, name, inputs, error) from error
    return inputs


def _owners(module: torch.nn.Module) -> set[str]:
    names = (name for name, _ in module.named_parameters(remove_duplicate=False))
    return {name.rpartition(".")[0] for name in names}
