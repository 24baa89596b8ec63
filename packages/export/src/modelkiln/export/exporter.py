"""From a checkpoint, or a torch module, to a bundle."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, InputError
from modelkiln.contract.output import staged_folder
from modelkiln.export.checkpoint import locate
from modelkiln.export.families import describe
from modelkiln.export.options import ExportOptions


def export(
    model: str | os.PathLike[str] | Any,
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dialect: str = "onnxruntime",
    layout: str = "hub",
    max_length: int | None = None,
    image_size: tuple[int, int] | None = None,
    image_position: int | None = None,
    input_size: tuple[int, int] | None = None,
    eagle_layers: Sequence[int] | None = None,
    trace: bool = False,
    example_inputs: object = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    output_names: Sequence[str] | None = None,
) -> Bundle:
    """Write `model`, a Hub id, a checkpoint folder or a torch module, as the bundle `output`.

    `revision` is a branch, tag or commit on the Hub. A failure leaves `output` as it was.

    `layout="parts"` fixes `max_length` tokens, an image resized to `image_size` (height, width)
    after `image_position` tokens of the prompt, and optionally its `input_size` before resizing.

    For an EAGLE-3 draft, `eagle_layers` are the base's three layers whose inputs it reads.

    With `trace`, a checkpoint of any architecture goes through `torch.export`, as a module always
    does. A module needs `example_inputs`: a tensor, a tuple of its arguments or a dict of keyword
    arguments. `dynamic_axes` is like `{"x": {0: "batch"}}`, with the names of `forward`'s
    parameters. A traced graph has standard operators only, which both dialects allow.
    """
    options = ExportOptions(
        dialect,
        layout,
        max_length=max_length,
        image_size=image_size,
        image_position=image_position,
        input_size=input_size,
    )
    is_module = _is_module(model)
    if is_module:
        _refuse("is for a Hub id, not a module", revision=revision)
    else:
        _refuse(
            "is for a torch module. Load the model and pass that",
            example_inputs=example_inputs,
            dynamic_axes=dynamic_axes,
            output_names=output_names,
        )
    if (trace or is_module) and layout != "hub":
        raise InputError(f"Tracing writes one graph, not the layout {layout}. Leave out either.")
    from modelkiln.export.eagle.description import describe_draft
    from modelkiln.export.eagle.layers import checked_layers

    layers = None if eagle_layers is None else checked_layers(eagle_layers)
    if trace or is_module:
        _refuse("is for a draft's checkpoint, which is not traced", eagle_layers=layers)

    earlier = Bundle(Path(output))
    # Staging comes first, so that a bad destination is found before any download.
    with staged_folder(earlier.path, "bundle") as staged:
        if is_module:
            from modelkiln.export.tracing import extra

            extra.require(extra.FOR_MODULES, "Exporting a module")
            from modelkiln.export.tracing.writer import write_traced

            write_traced(model, staged, earlier, example_inputs, dynamic_axes, output_names)
        elif trace:
            from modelkiln.export.tracing import extra

            extra.require(extra.FOR_CHECKPOINTS, "--trace")
            from modelkiln.export.tracing.checkpoints import trace_checkpoint

            trace_checkpoint(model, revision, staged, earlier)
        else:
            checkpoint = locate(model, revision, check=lambda at: _check(at, options, layers))
            if draft := describe_draft(checkpoint.folder):
                from modelkiln.export.eagle.graph import write_draft

                write_draft(checkpoint, draft, staged, earlier, dialect, layers)
            else:
                from modelkiln.export.assembly import write_bundle

                write_bundle(checkpoint, staged, earlier, options)
    return earlier


def _check(folder: Path, options: ExportOptions, eagle_layers: list[int] | None) -> None:
    from modelkiln.export.eagle.description import describe_draft

    draft = describe_draft(folder)
    options.check(draft.layer if draft else describe(folder))
    if draft is None:
        _refuse("is for an EAGLE draft, and this model is none", eagle_layers=eagle_layers)


def _is_module(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return False
    loaded = sys.modules.get("torch")  # whoever has a module has imported it
    if loaded is None or not isinstance(model, loaded.nn.Module):
        raise InputError(
            f"The model must be a Hub id, a folder or a torch module, not {type(model).__name__}."
        )
    return True


def _refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name} {reason}.")
