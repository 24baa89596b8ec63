"""A loaded engine."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from modelkiln.contract.cpu import thread_count
from modelkiln.contract.errors import DamagedFileError, InputError, LimitError, RunnerError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import _native
from modelkiln.engine.options import Keywords, Options
from modelkiln.engine.plan import PLAN, WEIGHTS, Plan
from modelkiln.engine.prompts import Prompt, read_prompt
from modelkiln.engine.results import Completion
from modelkiln.engine.runners import abi
from modelkiln.engine.runners.choice import load_runner
from modelkiln.engine.scheduler import Scheduler, page_count, step_rows
from modelkiln.engine.sequence import Generation, ImageRows, Scoring
from modelkiln.engine.streaming import Stream
from modelkiln.engine.text.stream import TextStream
from modelkiln.engine.text.tokenizer import Tokenizer, end_token_ids
from modelkiln.engine.weights import read_weights

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    from modelkiln.engine.vision.encoder import Encoder
    from modelkiln.engine.vision.processor import Prepared, Processor


class Engine:
    """A model ready to run. Get one from `Engine.load`. Threads may share it."""

    def __init__(
        self,
        folder: Path,
        threads: int,
        runner: _native.Runner,
        max_image_tokens: int | None = None,
    ) -> None:
        manifest = Manifest.read(folder, "engine")
        manifest.check_sizes(folder, [PLAN, WEIGHTS])
        with ThreadPoolExecutor(1) as pool:
            weights = pool.submit(read_weights, folder, manifest)
            for name in manifest.files.keys() - {WEIGHTS}:
                manifest.check_content(folder, name)
            self._plan = Plan.read(folder / PLAN)
            self._tokenizer = Tokenizer.load(folder)
            self._ends = end_token_ids(folder, self._tokenizer)
        self._runner = runner.name
        self._threads = threads
        self._processor: Processor | None = None
        self._encoder: Encoder | None = None
        if "vision_mode" in manifest.options:
            self._add_vision(folder, manifest, max_image_tokens)
        elif max_image_tokens is not None:
            raise InputError("max_image_tokens is set, but this model takes only text.")
        session = _open_session(folder, self._plan, weights.result(), runner, threads)
        self._scheduler = Scheduler(session, self._plan.limits, self._plan.long_rope_after)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        threads: int | None = None,
        runner: str | None = None,
        *,
        max_image_tokens: int | None = None,
    ) -> Self:
        """By default, a thread for each core of the CPU budget and the best runner for this CPU.

        An image that would take more than `max_image_tokens` is scaled down until it fits.
        """
        return cls(Path(path), thread_count(threads), load_runner(runner), max_image_tokens)

    @property
    def runner(self) -> str:
        """The runner in use, such as "cpu_avx2"."""
        return self._runner

    @property
    def mode(self) -> str:
        """The graph that the engine was built from, such as "q4"."""
        return self._plan.mode

    @property
    def takes_images(self) -> bool:
        return self._encoder is not None

    def logits(self, prompt: Prompt) -> "npt.NDArray[np.float32]":
        """The logits after each token of the prompt, [tokens, vocabulary], from an empty cache."""
        import numpy as np

        ids, images = self._read(prompt)
        logits = np.empty((len(ids), self._plan.logits.width), np.float32)
        sequence = Scoring(ids, logits.data)
        sequence.images = self._encode(images)
        try:
            self._scheduler.submit(sequence)
            while not sequence.done:
                self._scheduler.advance(sequence)
        finally:
            self._scheduler.finish(sequence)
        if sequence.error:
            raise sequence.error
        return logits

    def generate(self, prompt: Prompt, **options: Unpack[Keywords]) -> Completion:
        """The whole answer to raw text, token ids or chat messages."""
        ids, images = self._read(prompt)
        with self._stream(ids, images, Options.of(options)) as stream:
            pieces = list(stream)
        reason = pieces[-1].finish_reason
        assert reason is not None
        tokens = [token for piece in pieces for token in piece.token_ids]
        return Completion("".join(piece.text for piece in pieces), tokens, reason, len(ids))

    def stream(self, prompt: Prompt, **options: Unpack[Keywords]) -> Stream:
        """The answer, piece by piece. All of an engine's open streams advance in one batch."""
        return self._stream(*self._read(prompt), Options.of(options))

    def close(self) -> None:
        """Free the weights, the cache and the threads."""
        self._scheduler.close()
        if self._encoder is not None:
            self._encoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _add_vision(self, folder: Path, manifest: Manifest, max_image_tokens: int | None) -> None:
        from modelkiln.engine.vision.encoder import Encoder
        from modelkiln.engine.vision.processor import Processor

        self._processor = Processor(folder, self._tokenizer, max_image_tokens)
        limits = self._plan.limits
        width = next(op.out.width for op in self._plan.ops if op.kind == "embed" and op.out)
        # Enough for the images of a full batch of chats.
        kept = (limits.max_input_len * limits.max_batch_size, width)
        self._encoder = Encoder(folder, manifest, self._processor.tiling, self._threads, kept)

    def _read(self, prompt: Prompt) -> "tuple[list[int], Prepared | None]":
        return read_prompt(prompt, self._tokenizer, self._plan, self._processor)

    def _encode(self, images: "Prepared | None") -> ImageRows | None:
        return self._encoder.rows(images) if images and self._encoder else None

    def _stream(self, ids: list[int], images: "Prepared | None", options: Options) -> Stream:
        capacity = self._plan.limits.max_kv_cache_capacity
        if len(ids) >= capacity:
            raise LimitError(
                f"The prompt has {len(ids):,} tokens, which leaves no room for an answer in a "
                f"cache of {capacity:,}. Shorten it."
            )
        stop = () if options.stop is None else options.stop
        if self._tokenizer is None and stop:
            raise InputError("This engine has no tokenizer.json, so it cannot honour stop strings.")
        text = TextStream(self._tokenizer, ids, stop) if self._tokenizer else None
        sequence = Generation(ids, options, self._ends, capacity)
        sequence.images = self._encode(images)
        return Stream(self._scheduler, sequence, text)


def _open_session(
    folder: Path, plan: Plan, weights: memoryview, runner: _native.Runner, threads: int
) -> _native.Session:
    try:
        return _native.Session(
            runner,
            b"".join(map(abi.pack_op, plan.ops)),
            plan.buffer_widths,
            weights,
            plan.logits,
            step_rows(plan.limits),
            page_count(plan.limits),
            abi.TYPES[plan.kv_dtype],
            threads,
        )
    except (KeyError, OverflowError, TypeError, struct.error):
        problem = "a field has the wrong type or an unknown value"
    except _native.Failure as failure:
        status, problem = failure.args
        if status == abi.NO_MEMORY:
            raise LimitError(
                f"{folder} does not fit this machine: {problem}. Build it with a smaller "
                "--max-kv-cache-capacity or --max-batch-size."
            ) from None
        if status != abi.INVALID:
            raise RunnerError(f"The runner cannot start {threads} threads: {problem}.") from None
    raise DamagedFileError(f"{folder / PLAN} is damaged: {problem}. Build the engine again.")
