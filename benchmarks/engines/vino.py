"""OpenVINO GenAI on the Q4_0 GGUF, through the paged-attention pipeline.

That is what `LLMPipeline` runs on a CPU. Used directly, it advances one step at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.method import THREADS

CACHE_TYPE = "f16"
BLOCK_TOKENS = 32  # in its cache on a CPU


class OpenvinoDriver:
    def __init__(self, path: str, capacity: int) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = capacity
        scheduler.enable_prefix_caching = False
        # Set aside now, rather than grown while it is timed.
        scheduler.num_kv_blocks = capacity // BLOCK_TOKENS + 2
        properties = {"INFERENCE_NUM_THREADS": THREADS, "KV_CACHE_PRECISION": CACHE_TYPE}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            path, scheduler, "CPU", properties
        )
        self._request: Any = None
        self._requests = self._length = 0
        release = openvino_genai.__version__.partition("-")[0]
        self.description = (
            f"OpenVINO GenAI {release}, Q4_0, paged attention, {CACHE_TYPE} cache, whole prompts"
        )

    def reset(self, length: int) -> None:
        if self._request is not None:
            self._request.cancel()
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        self._request, self._length = None, length

    def prefill(self, prompt: Sequence[int]) -> int:
        config = openvino_genai.GenerationConfig()
        config.max_new_tokens = self._length - len(prompt)
        config.ignore_eos = True
        self._requests += 1
        ids = openvino.Tensor(np.array([prompt], np.int64))
        self._request = self._pipeline.add_request(self._requests, ids, config)
        return self.step()

    def step(self) -> int:
        while not self._request.can_read():
            if not self._pipeline.has_non_finished_requests():
                raise RuntimeError(f"OpenVINO ended the sequence: {self._request.get_status()}.")
            self._pipeline.step()
        (output,) = self._request.read().values()
        (token,) = output.generated_ids
        return int(token)
