"""One run, from the source's files to the output bundle."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, UnsupportedError, progress
from modelkiln.contract.bundle import graph_name
from modelkiln.contract.onnx_files import save_model, weight_bytes
from modelkiln.quantize.channels import check_vectors
from modelkiln.quantize.destination import staged_bundle
from modelkiln.quantize.editing import Editor
from modelkiln.quantize.folding import fold_scales
from modelkiln.quantize.report import Report, describe, skipped_weights
from modelkiln.quantize.rewrite import rewrite
from modelkiln.quantize.settings import MODES, Settings
from modelkiln.quantize.sites import survey
from modelkiln.quantize.source import open_source


def run(source_path: Path, output: Path, settings: Settings) -> Report:
    mode, name = MODES[settings.mode], graph_name(settings.mode)
    source = open_source(source_path)
    model = source.model
    found = survey(model.graph, mode.bits, settings.head_bits)
    if not found.sites:
        reasons = "".join(f" Skipped {line}." for line in describe(skipped_weights(model, found)))
        raise UnsupportedError(
            f"{source.graph} has no float linear or embedding to quantize. "
            f"It may be quantized already.{reasons}"
        )
    check_vectors(model.graph, found.sites)

    record: dict[str, Any] = {"method": settings.method, "head_bits": settings.head_bits}
    with (
        staged_bundle(output, source, settings.mode, record) as staged,
        ThreadPoolExecutor(settings.threads) as pool,
    ):
        editor = Editor(model)
        fold_scales(editor, found.sites, pool)
        rewrite(editor, found, mode.accuracy_level, pool)
        record["skipped"] = skipped_weights(model, found)
        with progress.stage(f"Quantizing to {settings.mode}", weight_bytes(model)) as advance:
            save_model(model, staged / name, advance)
        size = sum(file.stat().st_size for file in staged.glob(name + "*"))
    return Report(Bundle(output), output / name, source.size, size, found, record["skipped"])
