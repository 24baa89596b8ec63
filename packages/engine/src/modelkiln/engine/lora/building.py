"""What an engine must keep from its graph, so that adapters fit it later."""

import json
from collections.abc import Mapping
from pathlib import Path

from modelkiln.contract.errors import DamagedFileError, UnsupportedError
from modelkiln.contract.textfiles import write_json
from modelkiln.engine.lora import FOLDS
from modelkiln.engine.lora.targets import MISFITS, find_targets
from modelkiln.engine.plan import Plan

_FOLDS_KEY = "modelkiln.folds"  # docs/quantize.md gives the format


def write_lora_files(folder: Path, metadata: Mapping[str, str], plan: Plan) -> None:
    for op in plan.ops:
        if op.kind == "linear" and len(op.module_rows) != 2 * len(op.modules):
            raise UnsupportedError(
                f"Adapters cannot be matched to this graph, as it does not say which module of "
                f"the checkpoint {op.modules[0]!r} is. Make it with `modelkiln export`, or build "
                "without --max-lora-rank."
            )
    try:
        folds = {"scales": [], "inputs": {}, "outputs": {}} | json.loads(
            metadata.get(_FOLDS_KEY, "{}")
        )
        find_targets(plan, folds)
    except (*MISFITS, RecursionError) as error:
        raise DamagedFileError(
            f"The graph's {_FOLDS_KEY} does not fit it ({error}). Quantize the bundle again."
        ) from error
    if unknown := sorted(folds.keys() - {"scales", "inputs", "outputs"}):
        raise UnsupportedError(
            f"The graph's weights have {unknown[0]!r} folded in, which adapters cannot be fitted "
            "to. Upgrade modelkiln, or build without --max-lora-rank."
        )
    write_json(folder / FOLDS, folds)
