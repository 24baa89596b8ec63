"""llama.cpp through its C API, which leaves out the copies that the `Llama` class makes."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
import numpy.typing as npt

from benchmarks.method import SCORED, THREADS
from benchmarks.processes import BenchmarkError

BATCH = 512
_FLASH = {
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_VECTOR_FEATURES = ("AVX = 1", "NEON = 1")


class LlamaDriver:
    def __init__(self, path: str, capacity: int, flash: bool = True) -> None:
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode()
        if not any(feature in features for feature in _VECTOR_FEATURES):
            raise BenchmarkError(
                f"This llama.cpp has no vector kernels ({features}), so timing it would be unfair. "
                "Build llama-cpp-python from source with CMAKE_ARGS=-DGGML_NATIVE=ON."
            )
        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers = 0
        loading.use_extra_bufts = True  # repack the weights for this CPU
        # Read, not mapped: the kernel may drop the mapped pages of a worker that waits its turn.
        loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        if not self._model:
            raise BenchmarkError(f"llama.cpp cannot load {path}.")
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = capacity
        params.n_batch = params.n_ubatch = BATCH
        params.n_threads = params.n_threads_batch = THREADS
        params.flash_attn_type = _FLASH[flash]
        params.no_perf = True
        self._context = llama_cpp.llama_init_from_model(self._model, params)
        if not self._context:
            raise BenchmarkError(f"llama.cpp cannot make a context of {capacity} tokens.")
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._last = (llama_cpp.llama_token * 1)()
        self._step = llama_cpp.llama_batch_get_one(self._last, 1)
        enabled = [part.split()[-3] for part in features.split("|") if part.endswith("= 1 ")]
        self.description = (
            f"llama-cpp-python {llama_cpp.__version__}, {Path(path).stem.upper()}, repacked, "
            f"batches of {BATCH}, flash attention {'on' if flash else 'off'}, "
            f"built with {' '.join(enabled)}"
        )

    def reset(self, length: int) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens in the cache."""
        memory = llama_cpp.llama_get_memory(self._context)
        if not llama_cpp.llama_memory_seq_rm(memory, 0, length, -1):
            raise BenchmarkError(f"llama.cpp cannot cut its cache to {length} tokens.")

    def prefill(self, prompt: Sequence[int]) -> int:
        for start in range(0, len(prompt), BATCH):
            self._feed(prompt[start : start + BATCH], outputs=int(start + BATCH >= len(prompt)))
        return self._choose()

    def step(self) -> int:
        self._decode(self._step)
        return self._choose()

    def scored_logits(self, window: Sequence[int]) -> npt.NDArray[np.float32]:
        self.reset(len(window))
        self._feed(window, outputs=SCORED)
        return np.stack([self._logits(row) for row in range(-SCORED, 0)])

    def weight_bytes(self) -> int:
        return int(llama_cpp.llama_model_size(self._model))

    def _feed(self, tokens: Sequence[int], outputs: int) -> None:
        """Append `tokens`, with logits for the last `outputs` of them."""
        count = len(tokens)
        ids = (llama_cpp.llama_token * count)(*tokens)
        wanted = (ctypes.c_int8 * count)(*[0] * (count - outputs), *[1] * outputs)
        batch = llama_cpp.llama_batch_get_one(ids, count)
        batch.logits = wanted
        self._decode(batch)

    def _decode(self, batch: object) -> None:
        if status := llama_cpp.llama_decode(self._context, batch):
            raise BenchmarkError(f"llama_decode returned {status}.")

    def _logits(self, row: int) -> npt.NDArray[np.float32]:
        """A view of llama.cpp's own buffer."""
        pointer = llama_cpp.llama_get_logits_ith(self._context, row)
        return np.ctypeslib.as_array(pointer, (self._vocab,))

    def _choose(self) -> int:
        token = self._last[0] = int(self._logits(-1).argmax())
        return token
