"""onnxruntime-genai, on the int4 model of its own builder."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime_genai as og

from benchmarks.method import THREADS


class GenaiDriver:
    def __init__(self, path: str, capacity: int) -> None:
        config = og.Config(path)
        session = {"intra_op_num_threads": THREADS, "inter_op_num_threads": 1}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self._model = og.Model(config)
        self._generator: Any = None
        self.description = (
            f"onnxruntime-genai {og.__version__}, int4, accuracy level 4, pruned head"
        )

    def reset(self, length: int) -> None:
        self._generator = None  # frees the old cache before the new one is allocated
        params = og.GeneratorParams(self._model)
        params.set_search_options(do_sample=False, min_length=length, max_length=length)
        self._generator = og.Generator(self._model, params)

    def prefill(self, prompt: Sequence[int]) -> int:
        self._generator.append_tokens(np.array(prompt, np.int32))
        return self.step()  # the logits exist already, so this only chooses

    def step(self) -> int:
        self._generator.generate_next_token()
        return int(self._generator.get_next_tokens()[0])
