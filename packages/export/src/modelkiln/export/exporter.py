"""From a checkpoint to a bundle."""

import os
from pathlib import Path

from modelkiln.contract import Bundle, InputError
from modelkiln.contract.output import staged_folder
from modelkiln.export.checkpoint import locate

DIALECTS = ("onnxruntime", "standard")
LAYOUTS = ("hub", "parts")


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dialect: str = "onnxruntime",
    layout: str = "hub",
) -> Bundle:
    """Write `model`, a Hub id or a checkpoint folder, as the bundle `output`.

    `revision` is a branch, tag or commit on the Hub. A failure leaves `output` as it was.
    """
    from modelkiln.export.assembly import write_bundle

    _check_choice("dialect", dialect, DIALECTS)
    _check_choice("layout", layout, LAYOUTS)
    destination = Path(output)
    # Staging comes first, so that a bad destination is found before any download.
    with staged_folder(destination, "bundle") as staged:
        checkpoint = locate(model, revision)
        write_bundle(checkpoint, staged, Bundle(destination), dialect=dialect, layout=layout)
    return Bundle(destination)


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"There is no {name} {value!r}. Choose one of: {', '.join(choices)}.")
