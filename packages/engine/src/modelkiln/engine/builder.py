"""Building an engine folder from a bundle."""

import os
from dataclasses import asdict
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.engine.limits import DEFAULT_BATCH_SIZE, DEFAULT_TREE_SIZE
from modelkiln.engine.request import Request


def build(
    onnx_dir: str | os.PathLike[str],
    engine_dir: str | os.PathLike[str],
    *,
    mode: str | None = None,
    backend: str = "auto",
    max_input_len: int | None = None,
    max_kv_cache_capacity: int | None = None,
    max_batch_size: int = DEFAULT_BATCH_SIZE,
    max_lora_rank: int = 0,
    eagle_base: bool = False,
    eagle_draft: bool = False,
    max_verify_tree_size: int = DEFAULT_TREE_SIZE,
    max_draft_tree_size: int = DEFAULT_TREE_SIZE,
    profiling_detailed: bool = False,
    kv_dtype: str | None = None,
    activations: str = "auto",
    vision_mode: str | None = None,
    provider: str | None = None,
    so_library: str | os.PathLike[str] | None = None,
) -> Path:
    """Lower the bundle's graph, pack its weights, and return the engine's folder.

    `max_input_len` is 1,024 and `max_kv_cache_capacity` 4,096, unless the model takes fewer.
    `kv_dtype` is fp16 for a quantized graph, and otherwise fp32. `activations` of quantized
    linears are "int8" or "float"; "auto" is what the graph asks for.

    A vision-language model's two limits also have room for its largest image. `vision_mode`
    chooses among the bundle's vision encoders, and is by default the decoder's mode.

    A graph that does not lower runs in onnxruntime, on `provider`, unless `backend` is "native".
    """
    request = Request(
        Path(onnx_dir),
        Path(engine_dir),
        mode=mode,
        backend=backend,
        max_input_len=max_input_len,
        max_kv_cache_capacity=max_kv_cache_capacity,
        max_batch_size=max_batch_size,
        max_lora_rank=max_lora_rank,
        eagle_base=eagle_base,
        eagle_draft=eagle_draft,
        max_verify_tree_size=max_verify_tree_size,
        max_draft_tree_size=max_draft_tree_size,
        profiling_detailed=profiling_detailed,
        kv_dtype=kv_dtype,
        activations=activations,
        vision_mode=vision_mode,
        provider=provider,
        so_library=None if so_library is None else Path(so_library),
    )
    progress.debug(", ".join(f"{name}={value}" for name, value in asdict(request).items()))
    # This brings NumPy and onnx, which a process that only runs engines never needs.
    from modelkiln.engine.backends import build_engine

    build_engine(request)
    return request.engine_dir
