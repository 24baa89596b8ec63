"""What a MODEL that is not yet an engine is, and which stages it lacks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract import Bundle, InputError
from modelkiln.contract.bundle import COMPANION_FILES, UNQUANTIZED, VISION, mode_named
from modelkiln.contract.manifest import MANIFEST, stamp
from modelkiln.engine.configs import model_config
from modelkiln.engine.parts import (
    genai_mode,
    lone_genai_graph,
    may_hold_decoder,
    refuse_draft,
    refuse_five_parts,
)
from modelkiln.export.checkpoint import Checkpoint, locate

DEFAULT_MODE = "q4"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Source:
    name: str  # a Hub id or an absolute path
    content: Checkpoint | Bundle
    identity: dict[str, Any]  # JSON that changes when the files do
    mode: str  # that the engine is to have
    has_mode: bool = False  # whether `content` is a bundle with a graph of that mode
    dialect: str = "onnxruntime"  # in which a checkpoint is to be exported

    @property
    def takes_images(self) -> bool:
        if isinstance(self.content, Bundle):
            return VISION in self.content.parts
        return model_config(Path(self.content)).get("vision_config") is not None


def find_source(
    model: str, folder: Path | None, mode: str | None, usual: str = DEFAULT_MODE
) -> Source:
    """`folder` is the one that `model` names, if it names one. `usual` stands in for no `mode`."""
    if folder is not None and _is_bundle(folder):
        return _bundle_source(Bundle(folder), mode, usual)
    mode = usual if mode is None else mode
    _check_can_be_made(mode)
    checkpoint = locate(model, prefer_cached=True)
    return Source(str(folder or model), checkpoint, checkpoint.identity, mode)


def _is_bundle(folder: Path) -> bool:
    # Many checkpoints carry another tool's graphs in onnx/. Their own weights come first.
    has_weights = any(any(folder.glob(name)) for name in _WEIGHTS)
    return (folder / MANIFEST).exists() or (not has_weights and may_hold_decoder(folder))


def _bundle_source(bundle: Bundle, mode: str | None, usual: str) -> Source:
    refuse_five_parts(bundle)
    refuse_draft(bundle.path)
    graphs = bundle.graphs
    if (lone := lone_genai_graph(bundle)) is not None:
        graphs = {genai_mode(lone): lone}
    if mode is None and (usual in graphs or UNQUANTIZED in graphs):
        mode = usual
    if mode is not None and mode not in graphs and UNQUANTIZED in graphs:
        _check_can_be_made(mode)
        graph = graphs[UNQUANTIZED]
    elif lone is not None and mode not in (None, *graphs):
        raise InputError(f"{bundle.path} has no {mode} graph. It has: {', '.join(graphs)}.")
    else:
        graph = lone or bundle.graph(mode)
    # Hashing would read gigabytes on every run.
    files = [*graph.parent.iterdir(), *(bundle.path / name for name in COMPANION_FILES)]
    identity = {str(file): stamp(file) for file in files if file.is_file()}
    mode = mode_named(mode or next(iter(graphs)))
    return Source(str(bundle.path), bundle, identity, mode, has_mode=mode in graphs)


def _check_can_be_made(mode: str) -> None:
    if mode == DEFAULT_MODE:  # spares the usual run the quantizer's imports
        return
    from modelkiln.quantize.modes import MODES, STATIC

    modes = [*(name for name, each in MODES.items() if each.scheme != STATIC), UNQUANTIZED]
    if mode in MODES and mode not in modes:
        raise InputError(f"Mode {mode} needs calibration data. Make it with `modelkiln quantize`.")
    if mode not in modes:
        raise InputError(f"There is no mode {mode!r}. Choose one of: {', '.join(modes)}.")
