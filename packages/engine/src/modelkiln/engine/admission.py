"""From a prompt and its options to a stream. Every refusal comes before the batch is touched."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from modelkiln.engine import _native
from modelkiln.engine.errors import PromptTooLongError
from modelkiln.engine.options import OptionError, Options
from modelkiln.engine.plan import Plan
from modelkiln.engine.sequence import Generation, ImageRows
from modelkiln.engine.streaming import Decoder, Stream
from modelkiln.engine.text.stream import TextStream
from modelkiln.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from modelkiln.engine.lora.registry import Adapter
    from modelkiln.engine.steering import Sampler
    from modelkiln.engine.structured.grammars import Grammar, Grammars
    from modelkiln.engine.structured.request import Structure


@dataclass(frozen=True)
class Admitted:
    """A request that is ready for the batch. It may be started any number of times."""

    ids: list[int]
    options: Options
    grammar: "Grammar | None"
    adapter: "Adapter | None" = None
    images: ImageRows | None = None


def check_options(keywords: Mapping[str, Any]) -> None:
    """Make every refusal that needs no engine."""
    _structure(Options(**keywords))


def _structure(options: Options) -> "Structure | None":
    if not options.structured:
        return None
    from modelkiln.engine.structured.request import read_structure

    return read_structure(options)


class Admission:
    def __init__(
        self, plan: Plan, tokenizer: Tokenizer | None, ends: Set[int], runner: _native.Runner
    ) -> None:
        self._tokenizer, self._ends, self._runner = tokenizer, ends, runner
        self._capacity, self._width = plan.limits.max_kv_cache_capacity, plan.logits.width

    def structure(self, options: Options) -> "Structure | None":
        structure = _structure(options)
        if structure and not (self._tokenizer and self._predicted_ends):
            option = "tools" if structure.calls else "response_format"
            lacks = "end token" if self._tokenizer else "tokenizer.json"
            raise OptionError(f"This engine has no {lacks}, so it cannot honour {option}.", option)
        return structure

    def admit(self, ids: list[int], options: Options, structure: "Structure | None") -> Admitted:
        if len(ids) >= self._capacity and options.max_tokens != 0:
            raise PromptTooLongError(
                f"The prompt has {len(ids):,} tokens, which leaves no room for an answer in a "
                f"cache of {self._capacity:,}. Shorten it."
            )
        if self._tokenizer is None and options.stop:
            raise OptionError(
                "This engine has no tokenizer.json, so it cannot honour stop strings.", "stop"
            )
        if (highest := max(options.biases(), default=0)) >= self._width:
            raise OptionError(
                f"logit_bias has token {highest}, but the model's ids are 0 to {self._width - 1}.",
                "logit_bias",
            )
        return Admitted(ids, options, self._grammars.compile(structure) if structure else None)

    def start(self, scheduler: Decoder, request: Admitted, choice: int = 0) -> Stream:
        """Each `choice` of a seeded request has the next seed."""
        options, ids, tokenizer = request.options, request.ids, self._tokenizer
        if choice and options.seed is not None:
            options = replace(options, seed=(int(options.seed) + choice) % 2**64)
        scored = options.logprobs is not None or options.prompt_logprobs is not None
        grammar = request.grammar
        if scored or grammar or options.logit_bias:
            from modelkiln.engine.steering import Steered

            constraint = grammar.constraint(len(ids)) if grammar else None
            sequence: Generation = Steered(
                ids, options, self._ends, self._capacity, self._sampler, constraint
            )
        else:
            sequence = Generation(ids, options, self._ends, self._capacity)
        sequence.adapter, sequence.images = request.adapter, request.images
        shown, calls = (grammar.shown, grammar.reader()) if grammar else (frozenset[int](), None)
        text = TextStream(tokenizer, ids, options.stop or (), shown, calls) if tokenizer else None
        logprobs = None
        if scored:
            from modelkiln.engine.logprobs import Logprobs

            logprobs = Logprobs(sequence, options, tokenizer, shown)
        return Stream(scheduler, sequence, text, logprobs)

    @cached_property
    def _predicted_ends(self) -> frozenset[int]:
        return frozenset(token for token in self._ends if token < self._width)

    @cached_property
    def _grammars(self) -> "Grammars":
        from modelkiln.engine.structured.grammars import Grammars

        assert self._tokenizer is not None
        return Grammars(self._tokenizer, self._width, self._predicted_ends)

    @cached_property
    def _sampler(self) -> "Sampler":
        from modelkiln.engine.steering import Sampler

        return Sampler(self._runner, self._width)
