"""What an execution provider compiles from a graph, which the engine keeps in `provider/`.

Only `build` writes there, so the manifest covers every file. At a load the provider gets a folder
of its own. It names its files by the graph's nodes and not by the weights: one that it left in the
engine would outlive the next build, and give the old model's answers.
"""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from modelkiln.contract import progress
from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.leftovers import temporary_folder
from modelkiln.contract.manifest import MANIFEST, Manifest, list_files, stamp
from modelkiln.contract.providers import (
    CPU,
    Provider,
    Shapes,
    Tuning,
    find_provider,
    runtime,
    short_name,
)
from modelkiln.contract.sessions import Session

FOLDER = "provider"
# Options in the manifest. Settled files are never written again, whatever the inputs.
SHAPES, _SETTLED = "provider_shapes", "provider_settled"

_EXPORT = "Export the model with `modelkiln export --dialect standard`"
_FUSED = ("Attention", "LayerNormalization", "RotaryEmbedding", "Gelu")
_HEAVY = ("MatMul", "Gemm", "Conv", "Attention")


def refuse_operators(graph: ir.Graph, provider: Provider, name: Path) -> None:
    """A graph cut at such a node would need a range of shapes for every value across the cut."""
    if not provider.bounded:
        return
    foreign = sorted(
        {
            node.op_type
            for node in graph.all_nodes()
            if node.domain == "com.microsoft" or not (node.domain or onnx.defs.has(node.op_type))
        }
    )
    if not foreign:
        return
    fused = [operator for operator in foreign if operator.endswith(_FUSED)]
    modes = f"in mode {provider.mode} or fp32"
    remedy = _EXPORT if fused else f"Build it {modes}"
    if fused and fused != foreign:
        remedy += f" and build it {modes}"
    raise UnsupportedError(
        f"{short_name(provider.name)} takes only ai.onnx operators, but {name} has "
        f"{', '.join(foreign)}. {remedy}, or use --provider cuda."
    )


def staged_tuning(folder: Path, provider: Provider, shapes: Shapes) -> Tuning:
    if not provider.compiles:
        return Tuning()
    (folder / FOLDER).mkdir()
    return Tuning((folder / FOLDER).resolve(), shapes)


def record(session: Session, tuning: Tuning, *, bounded: bool = True) -> dict[str, Any]:
    """The manifest's options. `bounded` is whether every open axis has its range."""
    options: dict[str, Any] = {"provider": session.provider}
    if session.provider != CPU:
        options["provider_nodes"] = {name: dict(kinds) for name, kinds in session.shares.items()}
        shares = sorted(session.shares.items(), key=lambda item: item[0] != session.choice.name)
        progress.note(f"Nodes: {', '.join(f'{k.total():,} on {name}' for name, k in shares)}.")
    if tuning.cache is None:
        return options
    for name in list_files(tuning.cache):  # OpenVINO lets only their owner's group read them
        (tuning.cache / name).chmod(tuning.cache.stat().st_mode & 0o666)
    settled = not session.choice.bounded or (bounded and len(session.shares) == 1)
    return options | {SHAPES: tuning.shapes, _SETTLED: settled}


def warn_of_the_cpu(session: Session) -> None:
    """Arithmetic on shapes is there by design. Only what takes the time is worth a word."""
    left = session.shares.get(CPU, Counter()) if session.provider != CPU else Counter()
    heavy = [kind for kind in left if any(word in kind for word in _HEAVY)]
    if heavy:
        listed = ", ".join(f"{left[kind]:,} {kind}" for kind in heavy)
        remedy = f" {_EXPORT}." if any(kind.endswith("Attention") for kind in heavy) else ""
        progress.warn(f"{session.provider} leaves {listed} to the CPU provider.{remedy}")


def built_shapes(folder: Path, manifest: Manifest) -> Shapes:
    shapes = manifest.options.get(SHAPES, {})
    try:
        return {
            name: [[int(size) for size in shape] for shape in (least, usual, most)]
            for name, (least, usual, most) in shapes.items()
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise DamagedFileError(
            f"{SHAPES} in {folder / MANIFEST} is damaged. Build the engine again."
        ) from error


def provider_for(folder: Path, manifest: Manifest, name: str | None) -> Provider:
    """The one called `name`, or else the one that the engine was built with."""
    if name is not None:
        return find_provider(name)
    runtime()  # whose absence is no fault of the manifest
    built = manifest.options.get("provider")
    try:
        return find_provider(built)
    except (InputError, UnsupportedError) as error:
        raise type(error)(
            f"{folder / MANIFEST} asks for the provider {built!r:.80}, which --provider can "
            f"override. {error}"
        ) from error


def built_for(manifest: Manifest, provider: Provider) -> bool:
    return str(manifest.options.get("provider")).partition(":")[0] == provider.name


@contextmanager
def reused(folder: Path, manifest: Manifest, provider: Provider) -> Iterator[Tuning]:
    """What the build compiled, for as long as the provider may want it."""
    if not (provider.compiles and built_for(manifest, provider) and SHAPES in manifest.options):
        yield Tuning()
        return
    with temporary_folder() as cache:
        for name in manifest.files:
            if name.startswith(f"{FOLDER}/"):
                target = cache / name.removeprefix(f"{FOLDER}/")
                target.parent.mkdir(parents=True, exist_ok=True)
                if manifest.options.get(_SETTLED):
                    target.symlink_to((folder / name).resolve())
                else:
                    shutil.copyfile(folder / name, target)
        before = _stamps(cache)
        yield Tuning(cache, built_shapes(folder, manifest))
        if _stamps(cache) != before:
            progress.warn(
                f"{provider} compiled the graph again, as {folder} was built for another device, "
                "version or shape. Build it on this machine to spare each load that time."
            )


def _stamps(folder: Path) -> dict[str, list[int]]:
    return {name: stamp(folder / name) for name in list_files(folder)}
