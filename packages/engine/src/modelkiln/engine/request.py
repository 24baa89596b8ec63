"""What `build` was asked for, checked as far as it can be without reading the model."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path

from modelkiln.contract.errors import InputError, LimitError
from modelkiln.engine.limits import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_CAPACITY,
    DEFAULT_INPUT_LEN,
    DEFAULT_TREE_SIZE,
    Limits,
    check_limit,
)
from modelkiln.engine.plan import KV_BYTES

NATIVE, ONNXRUNTIME = "native", "onnxruntime"


@dataclass(frozen=True)
class Request:
    onnx_dir: Path
    engine_dir: Path
    mode: str | None = None
    backend: str = "auto"
    max_input_len: int | None = None
    max_kv_cache_capacity: int | None = None
    max_batch_size: int = DEFAULT_BATCH_SIZE
    max_lora_rank: int = 0
    eagle_base: bool = False
    eagle_draft: bool = False
    max_verify_tree_size: int = DEFAULT_TREE_SIZE
    max_draft_tree_size: int = DEFAULT_TREE_SIZE
    profiling_detailed: bool = False
    kv_dtype: str | None = None
    activations: str = "auto"
    vision_mode: str | None = None
    provider: str | None = None
    so_library: Path | None = None
    whole_context: bool = False  # both lengths are the model's, or what this machine's memory holds

    def __post_init__(self) -> None:
        _check_choice("backend", self.backend, ("auto", NATIVE, ONNXRUNTIME))
        _check_choice("activations", self.activations, ("auto", "int8", "float"))
        if self.kv_dtype is not None:
            _check_choice("kv_dtype", self.kv_dtype, KV_BYTES)
        for field in fields(Limits):
            if (value := getattr(self, field.name)) is not None:
                check_limit(field.name, value)
        if self.max_kv_cache_capacity is not None:
            self.limits()
        if self.eagle_base and self.eagle_draft:
            raise InputError(
                "eagle_base and eagle_draft are both set, but a model has one role. Build the base "
                "and then the draft, into the same engine folder."
            )
        native, other = self.needs_native, self.needs_onnxruntime
        if native and other:
            raise InputError(
                f"{native[0]} is for the native back end, and {other[0]} for the onnxruntime one. "
                "Leave out either."
            )

    @property
    def needs_native(self) -> list[str]:
        """The settings that only the native back end can honour."""
        given = {
            "backend native": self.backend == NATIVE,
            "max_lora_rank": self.max_lora_rank,
            "eagle_base": self.eagle_base,
            "eagle_draft": self.eagle_draft,
            "max_verify_tree_size": self.max_verify_tree_size != DEFAULT_TREE_SIZE,
            "max_draft_tree_size": self.max_draft_tree_size != DEFAULT_TREE_SIZE,
            "kv_dtype": self.kv_dtype,
            "activations": self.activations != "auto",
        }
        return [name for name, value in given.items() if value]

    @property
    def needs_onnxruntime(self) -> list[str]:
        given = {
            "backend onnxruntime": self.backend == ONNXRUNTIME,
            "provider": self.provider is not None,
            "so_library": self.so_library is not None,
        }
        return [name for name, value in given.items() if value]

    def limits(self, positions: int | None = None, image: int = 0) -> Limits:
        """For a model with that many `positions`, where one image takes at most `image` tokens."""
        for name in ("max_input_len", "max_kv_cache_capacity"):
            if positions is not None and (value := getattr(self, name) or 0) > positions:
                raise LimitError(f"{name} is {value:,}, but the model has {positions:,} positions.")
        usual = DEFAULT_CAPACITY + image
        capacity = self.max_kv_cache_capacity or min(usual, positions or usual)
        return Limits(
            self.max_input_len or min(DEFAULT_INPUT_LEN + image, capacity),
            capacity,
            self.max_batch_size,
            self.max_lora_rank,
            self.max_verify_tree_size,
            self.max_draft_tree_size,
        )


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
