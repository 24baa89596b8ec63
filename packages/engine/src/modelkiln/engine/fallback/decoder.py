"""A decoder graph in onnxruntime, run for one sequence at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.contract.errors import RunnerError, UnsupportedError
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.contract.providers import CPU, Tuning, runtime
from modelkiln.contract.sessions import Session
from modelkiln.engine.fallback.signature import EMBEDS, IDS, LOGITS, Array, Call, Signature

Cache = dict[str, Any]  # arrays, or onnxruntime's values on a device


class Decoder:
    def __init__(
        self,
        graph: Path,
        embedding: Path | None,
        config: dict[str, Any],
        library: OperatorLibrary | None,
        threads: int | None,
        provider: str | None,
        configure: Callable[[Any], None] | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        """`embedding` is the graph that makes `inputs_embeds`, if the decoder takes those."""
        self.session = session = Session(
            graph, library, threads, provider, configure, tuning=tuning
        )
        # The cache stays where attention reads it.
        on_host = any(kind.endswith("Attention") for kind in session.shares.get(CPU, ()))
        memory = "cpu" if on_host else session.choice.memory
        self._place = memory, 0 if memory == "cpu" else int(session.choice.device or 0)
        self.signature = Signature(session.get_inputs(), session.get_outputs(), config, str(graph))
        self._outputs = [LOGITS, *self.signature.presents.values()]
        self._embedding = None
        if EMBEDS in self.signature:
            if embedding is None:
                raise UnsupportedError(
                    f"{graph} takes {EMBEDS}, but there is no embed_tokens graph to make them. "
                    "Export the model again."
                )
            self._embedding = Session(embedding, library, 1, quiet=True)

    def embed(self, call: Call) -> npt.NDArray[np.float32] | None:
        """[1, tokens, width], with the images' features in their places."""
        if self._embedding is None:
            return None
        (found,) = self._embedding.run([EMBEDS], {IDS: np.array([call.ids], np.int64)})
        embeds = np.array(found, np.float32)
        for row, at in enumerate(call.places):
            if call.images is not None and (line := call.images.embeddings.get(at)):
                embeds[0, row] = np.frombuffer(line, np.float32)
        return embeds

    def run(self, call: Call, cache: Cache | None) -> tuple[npt.NDArray[np.float32], Cache]:
        """The logits that the graph gives, [rows, vocabulary], and the longer cache."""
        feed, cache = self.signature.feed(call, self.embed(call)), cache or self.signature.empty
        if self.session.whole is None:
            logits, *presents = self.session.run(self._outputs, feed | cache)
        else:
            logits, *presents = self._run_bound(feed | cache)
        rows = np.asarray(logits, np.float32).reshape(-1, logits.shape[-1])
        return rows, dict(zip(self.signature.presents, presents, strict=True))

    def _run_bound(self, feed: dict[str, Array]) -> list[Any]:
        session = self.session.whole
        try:
            binding = session.io_binding()
            for name, value in feed.items():
                is_bound = isinstance(value, runtime().OrtValue)
                (binding.bind_ortvalue_input if is_bound else binding.bind_cpu_input)(name, value)
            for name in self._outputs:
                binding.bind_output(name, *(("cpu", 0) if name == LOGITS else self._place))
            session.run_with_iobinding(binding)
            binding.clear_binding_inputs()  # the outputs keep it alive, and so the old cache
            logits, *presents = binding.get_outputs()
            return [logits.numpy(), *presents]
        except Exception as error:  # onnxruntime's errors share no other base
            raise RunnerError(f"onnxruntime failed: {str(error).strip()}") from error


def cache_bytes(cache: Cache) -> int:
    return sum(
        value.nbytes if isinstance(value, np.ndarray) else value.tensor_size_in_bytes()
        for value in cache.values()
    )
