"""Reading the folder that PEFT's `save_pretrained` writes. Every tensor is used or refused."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.textfiles import refuse_lfs_pointer
from modelkiln.engine.lora.config import Config
from modelkiln.engine.lowering.program import Floats

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"

_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<role>lora_A|lora_B|lora_magnitude_vector|base_layer)(?:\.weight)?"
)
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Pair:
    """A module's weights become `W + scale * up @ down`. DoRA then gives each row a new length."""

    down: Floats
    up: Floats
    scale: float
    lengths: Floats | None
    base: Floats | None  # PEFT saves W too if the module is the output head


@dataclass(frozen=True)
class Peft:
    path: Path
    config: Config
    pairs: dict[str, Pair]


def read_adapter(folder: Path) -> Peft:
    if not (folder / CONFIG).is_file():
        # PEFT saves an adapter that has a name in a subfolder, as a trainer does its checkpoints.
        inner = ", ".join(sorted(str(found.parent) for found in folder.glob(f"*/{CONFIG}")))
        remedy = f"one of these: {inner}" if inner else "the one that PEFT's save_pretrained wrote"
        raise InputError(f"{folder} is not a folder with an {CONFIG}. Name {remedy}.")
    config, path = Config(folder / CONFIG), folder / TENSORS
    if not path.exists() and (folder / "adapter_model.bin").exists():
        raise UnsupportedError(
            f"{folder} has its weights in a pickle, adapter_model.bin. Save them again with "
            "safe_serialization=True."
        )
    if not path.exists():
        raise InputError(f"{folder} has no {TENSORS}. Copy or save the adapter again.")
    modules: defaultdict[str, dict[str, Floats]] = defaultdict(dict)
    for name, tensor in _read_tensors(path).items():
        found = _NAME.fullmatch(name)
        if not found or found["role"] in modules[found["module"]]:
            raise UnsupportedError(
                f"{path} holds {name}, but an engine adapts only the weights of linears. Merge the "
                "adapter into its model with PEFT's merge_and_unload, and export that."
            )
        modules[found["module"]][found["role"]] = tensor
    if not modules:
        raise DamagedFileError(f"{path} holds no tensors. Save the adapter again.")
    config.check_patterns(modules)
    return Peft(
        folder, config, {name: _pair(path, config, name, modules[name]) for name in modules}
    )


def _pair(path: Path, config: Config, module: str, tensors: dict[str, Floats]) -> Pair:
    if config.passes_over(module):
        raise DamagedFileError(
            f"{path} has tensors for {module}, which {config.path.name} does not target. Save the "
            "adapter again."
        )
    needed = {"lora_A", "lora_B"} | ({"lora_magnitude_vector"} if config.dora else set())
    if odd := sorted(needed ^ tensors.keys() - {"base_layer"}):
        problem = "lacks" if odd[0] in needed else "has, without use_dora,"
        raise DamagedFileError(f"{path} {problem} the {odd[0]} of {module}. Save it again.")
    down, up, rank = tensors["lora_A"], tensors["lora_B"], config.rank(module)
    if down.ndim != 2 or up.ndim != 2:
        raise UnsupportedError(f"{path} adapts {module}, which is not a linear.")
    lengths = tensors.get("lora_magnitude_vector")
    if (len(down), up.shape[1]) != (rank, rank):
        raise DamagedFileError(
            f"{config.path} gives {module} rank {rank}, but its lora_A is {list(down.shape)} and "
            f"its lora_B {list(up.shape)}. Save the adapter again."
        )
    if lengths is not None and lengths.shape != (len(up),):
        raise DamagedFileError(
            f"In {path}, {module} has {len(up)} outputs, but a magnitude vector of "
            f"{list(lengths.shape)}. Save the adapter again."
        )
    return Pair(down, up, config.scale(module), lengths, tensors.get("base_layer"))


def _read_tensors(path: Path) -> dict[str, Floats]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    refuse_lfs_pointer(path, data)
    try:
        entries = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged ({error}). Copy or save it again.") from None
    tensors = {}
    for name in sorted(entries):
        entry = entries.pop(name)
        if entry["dtype"] not in _TYPES:
            raise UnsupportedError(f"In {path}, {name} is {entry['dtype']}, not a float.")
        if not entry["data"]:
            raise DamagedFileError(f"In {path}, {name} is empty. Save the adapter again.")
        values = np.frombuffer(entry["data"], _TYPES[entry["dtype"]]).reshape(entry["shape"])
        if entry["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        with np.errstate(over="ignore"):
            tensors[name] = values.astype(np.float32, copy=False)
        if not np.isfinite(tensors[name]).all():
            raise DamagedFileError(f"In {path}, {name} holds NaN or infinity. Train it again.")
    return tensors
