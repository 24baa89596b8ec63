"""A loaded engine."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from modelkiln.contract.cpu import thread_count
from modelkiln.contract.errors import InputError
from modelkiln.contract.locks import Hold
from modelkiln.contract.manifest import MANIFEST, Manifest
from modelkiln.engine.admission import Admission, Admitted
from modelkiln.engine.lora.registry import Adapter, Adapters
from modelkiln.engine.options import Keywords, Options
from modelkiln.engine.plan import PLAN, WEIGHTS, Plan
from modelkiln.engine.prompts import Prompt, read_prompt
from modelkiln.engine.request import ONNXRUNTIME
from modelkiln.engine.results import Completion
from modelkiln.engine.runners.choice import Runner, host_runner, load_runner
from modelkiln.engine.scheduler import Scheduler
from modelkiln.engine.sequence import ImageRows, Scoring
from modelkiln.engine.sessions import decoder_manifest, open_session, place
from modelkiln.engine.speculation.choice import Speculation, check_speculation, choose, open_drafter
from modelkiln.engine.streaming import Decoder, Stream
from modelkiln.engine.text.content import Tools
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
        runner: Runner,
        max_image_tokens: int | None = None,
        *,
        speculation: Speculation = "auto",
        tree_size: int | None = None,
        prefix_cache: bool = True,
        provider: str | None = None,
        named_runner: bool = False,
    ) -> None:
        check_speculation(speculation, tree_size)
        if not isinstance(prefix_cache, bool):
            raise InputError(f"prefix_cache must be True or False, not {prefix_cache!r}.")
        manifest = decoder_manifest(folder)
        self._hold = Hold(folder / MANIFEST)  # a vision encoder is read at the first image
        native = manifest.options.get("backend") != ONNXRUNTIME
        if native:
            _refuse(folder, "the native back end", {"provider": provider})
        else:
            given = {"speculation": speculation not in (None, "auto", "none")}
            given |= {"tree_size": tree_size is not None, "runner": named_runner}
            _refuse(folder, ONNXRUNTIME, given)
        manifest.check_sizes(folder, [PLAN, WEIGHTS])
        with ThreadPoolExecutor(1) as pool:
            weights = pool.submit(read_weights, folder, manifest)
            for name in manifest.files:
                if Path(name).name != WEIGHTS:  # checked as they are read
                    manifest.check_content(folder, name)
            self._plan = Plan.read(folder / PLAN)
            self._tokenizer = Tokenizer.load(folder)
            self._ends = end_token_ids(folder, self._tokenizer)
        self._folder = folder
        self._runner = runner.name
        self._threads = threads
        self._processor: Processor | None = None
        self._encoder: Encoder | None = None
        if "vision_mode" in manifest.options:
            self._add_vision(folder, manifest, max_image_tokens)
        elif max_image_tokens is not None:
            raise InputError("max_image_tokens is set, but this model takes only text.")
        self._scheduler: Decoder
        self._adapters: Adapters | None = None
        self._speculation: str | None = None
        if not native:
            from modelkiln.engine.fallback.scheduler import open_scheduler

            self._library = runner = host_runner(runner)  # it only samples
            other = open_scheduler(folder, manifest, self._plan, runner, threads, provider)
            self._scheduler, self._runner = other, other.name
            self._admission = Admission(self._plan, self._tokenizer, self._ends, runner)
            return
        choice, plan = choose(folder, manifest, self._plan, speculation, tree_size)
        arena = weights.result()
        runner, plan = place(runner, folder, manifest, plan, choice)
        self._plan, self._library, self._runner = plan, runner, runner.name
        session = open_session(folder, plan, arena, runner, threads)
        self._admission = Admission(plan, self._tokenizer, self._ends, host_runner(runner))
        # A device has its own copy of the weights, so the host's stays only for fitting adapters.
        kept = arena if plan.limits.max_lora_rank else memoryview(b"")
        self._adapters = Adapters(folder, plan, session, kept)
        if choice is None:
            self._scheduler = Scheduler(session, plan, prefix_cache)
            return
        from modelkiln.engine.speculation.verifier import Verifier

        drafter = open_drafter(
            choice, folder, manifest, plan, arena, self._tokenizer, runner, threads
        )
        self._scheduler = Verifier(session, plan, prefix_cache, drafter, tree_size)
        self._speculation = drafter.name

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        threads: int | None = None,
        runner: str | None = None,
        *,
        max_image_tokens: int | None = None,
        speculation: Speculation = "auto",
        tree_size: int | None = None,
        prefix_cache: bool = True,
        provider: str | None = None,
    ) -> Self:
        """By default, a thread for each core of the CPU budget and the best runner that fits.

        An image that would take more than `max_image_tokens` is scaled down until it fits.

        `speculation` is "lookup", "eagle", the folder of a smaller model's engine, "none", or
        "auto" for the EAGLE draft if there is one. Each step checks as many guesses as pay, unless
        `tree_size` fixes its tokens. Neither that nor `prefix_cache` changes an answer on a CPU.

        `provider` is onnxruntime's execution provider, for an engine of that back end.
        """
        return cls(
            Path(path),
            thread_count(threads),
            load_runner(runner),
            max_image_tokens,
            speculation=speculation,
            tree_size=tree_size,
            prefix_cache=prefix_cache,
            provider=provider,
            named_runner=runner not in (None, "auto"),
        )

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

    @property
    def speculation(self) -> str | None:
        """The drafter in use: "lookup", "eagle", or the name of a draft model's folder."""
        return self._speculation

    @property
    def adapters(self) -> list[str]:
        """The names of those that are loaded."""
        return self._adapters.names if self._adapters else []

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load a PEFT LoRA folder for `adapter=name`, in place of any that has this name."""
        self._registry().load(name, path)

    def unload_adapter(self, name: str) -> None:
        """Requests that have begun with it still end with it."""
        self._registry().unload(name)

    def logits(self, prompt: Prompt, *, adapter: str | None = None) -> "npt.NDArray[np.float32]":
        """The logits after each token of the prompt, [tokens, vocabulary], from an empty cache."""
        import numpy as np

        ids, images = self._read(prompt)
        logits = np.empty((len(ids), self._plan.logits.width), np.float32)
        sequence = Scoring(ids, logits)
        sequence.adapter, sequence.images = self._adapter(adapter), self._encode(images)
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
        with self.stream(prompt, **options) as stream:
            return stream.completion(list(stream))

    def stream(self, prompt: Prompt, **options: Unpack[Keywords]) -> Stream:
        """The answer, piece by piece. All of an engine's open streams advance in one batch."""
        return self._admission.start(self._scheduler, self._admit(prompt, Options.of(options)))

    def close(self) -> None:
        """Free the weights, the cache and the threads."""
        self._scheduler.close()
        if self._adapters is not None:
            self._adapters.close()
        if self._encoder is not None:
            self._encoder.close()
        self._hold.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _add_vision(self, folder: Path, manifest: Manifest, max_image_tokens: int | None) -> None:
        from modelkiln.engine.vision.encoder import Encoder
        from modelkiln.engine.vision.processor import Processor

        self._processor = Processor(folder, self._tokenizer, max_image_tokens)
        limits = self._plan.limits
        # onnxruntime's plan has no embedding.
        width = self._plan.hidden_size or manifest.options.get("hidden_size", 0)
        # Enough for the images of a full batch of chats.
        kept = (limits.max_input_len * limits.max_batch_size, width)
        self._encoder = Encoder(folder, manifest, self._processor.tiling, self._threads, kept)

    def _registry(self) -> Adapters:
        if self._adapters is None:
            raise InputError(f"{self._folder} runs on onnxruntime, which takes no adapters.")
        return self._adapters

    def _adapter(self, name: str | None) -> Adapter | None:
        return None if name is None else self._registry().get(name)

    def _read(self, prompt: Prompt, tools: Tools = ()) -> "tuple[list[int], Prepared | None]":
        return read_prompt(prompt, self._tokenizer, self._plan, self._processor, tools)

    def _encode(self, images: "Prepared | None") -> ImageRows | None:
        return self._encoder.rows(images) if images and self._encoder else None

    def _admit(self, prompt: Prompt, options: Options) -> Admitted:
        structure = self._admission.structure(options)
        ids, images = self._read(prompt, structure.tools if structure else ())
        request = self._admission.admit(ids, options, structure)
        return replace(request, adapter=self._adapter(options.adapter), images=self._encode(images))


def _refuse(folder: Path, back_end: str, given: Mapping[str, object]) -> None:
    for name in filter(given.get, given):
        raise InputError(f"{folder} runs on {back_end}, which takes no {name}. Leave it out.")
