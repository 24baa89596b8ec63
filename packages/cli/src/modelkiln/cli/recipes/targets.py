"""The stages, in the order in which they run."""

EXPORT, SLIM, QUANTIZE = "export", "slim", "quantize"
SIZE_LIMIT, FIX_GPU_BUFFERS, MERGE = "size-limit", "fix-gpu-buffers", "merge"
STAGES = (EXPORT, SLIM, QUANTIZE, SIZE_LIMIT, FIX_GPU_BUFFERS, MERGE)
ALL = "all"
TARGETS = (*STAGES, ALL)
