"""A request's grammar, compiled for one model."""

import json
import re
from collections.abc import Set
from functools import lru_cache, partial
from typing import Any

from modelkiln.engine.extras import require
from modelkiln.engine.forking import fork_safe_lock
from modelkiln.engine.options import OptionError
from modelkiln.engine.structured.calls import CallReader, Trigger
from modelkiln.engine.structured.constraint import Constraint
from modelkiln.engine.structured.extra import parser_limits
from modelkiln.engine.structured.request import Structure
from modelkiln.engine.structured.vocabulary import Vocabulary
from modelkiln.engine.text.call_formats import CallFormat
from modelkiln.engine.text.tokenizer import Tokenizer

MAX_CALLS = 32  # in one answer

# Split where JSON's own lexemes end. The lexer never backtracks, so with longer ones a bare call
# would shut out every JSON answer that starts as it does.
_LEXEME = re.compile(r'"[^"]*"|[:,] |[<\[]\|?/?[A-Za-z_]+\|?[>\]]|.', re.DOTALL)


class Grammar:
    """Any number of answers may follow it."""

    def __init__(
        self, structure: Structure, form: CallFormat | None, vocabulary: Vocabulary, matcher: Any
    ) -> None:
        self.shown = vocabulary.shown
        self._vocabulary, self._matcher, self._form = vocabulary, matcher, form
        self._free = structure.answer is None and not structure.must_call
        self._trigger = None if form is None else Trigger(form, structure.calls, self._free)

    def constraint(self, prompt_tokens: int) -> Constraint:
        trigger = self._trigger if self._free else None
        return Constraint(self._matcher.deep_copy(), self._vocabulary, prompt_tokens, trigger)

    def reader(self) -> CallReader | None:
        return CallReader(self._form, self._trigger) if self._form and self._trigger else None


class Grammars:
    """Reads the vocabulary at the first request, and keeps the latest grammars."""

    def __init__(self, tokenizer: Tokenizer, width: int, ends: Set[int]) -> None:
        self._tokenizer, self._read = tokenizer, partial(Vocabulary, tokenizer, width, ends)
        self._lock = fork_safe_lock()
        self._vocabulary: Vocabulary | None = None
        self._matcher = lru_cache(maxsize=16)(_matcher)

    def compile(self, structure: Structure) -> Grammar:
        with self._lock:
            if (vocabulary := self._vocabulary) is None:
                vocabulary = self._vocabulary = self._read()
        form = self._tokenizer.call_format() if structure.calls else None
        matcher = self._matcher(vocabulary, _lark(structure, form))
        if matcher.is_error():
            option = "tools" if structure.calls else "response_format"
            problem = matcher.get_error().partition("\n")[0][:300]
            raise OptionError(f"{option} cannot be enforced for this model: {problem}.", option)
        return Grammar(structure, form, vocabulary, matcher)


def _matcher(vocabulary: Vocabulary, lark: str) -> Any:
    make = require("llguidance").LLMatcher
    matcher = make(vocabulary.guidance, lark, log_level=0, limits=parser_limits())
    matcher.compute_bitmask()  # which fails if no token can start it
    return matcher


def _lark(structure: Structure, form: CallFormat | None) -> str:
    if form is None:
        return f"start: {structure.answer}"
    lines = ["start: calls"]
    if structure.answer is not None and not structure.must_call:
        lines = ["start: calls | answer", f"answer: {structure.answer}"]
    lead = f"{json.dumps(form.lead)}?" if form.lead else ""
    more = ""
    if structure.parallel and form.between is not None:
        more = f"({_literal(form.between)} call){{0,{MAX_CALLS - 1}}}"
    lines.append(f"calls: {lead} {_literal(form.opening)} call {more} {_literal(form.closing)}")
    calls = []
    for number, (name, rule) in enumerate(structure.calls.items()):
        start = _literal(form.before + name + form.middle)
        calls.append(f"{start} arguments{number} {_literal(form.after)}")
        lines.append(f"arguments{number}: {rule}")
    return "\n".join([*lines, f"call: {' | '.join(calls)}"])


def _literal(text: str) -> str:
    """Models of one family differ in the whitespace around a marker, so that may be left out."""
    lexemes = _LEXEME.findall(text)
    return " ".join(json.dumps(each) + "?" * each.isspace() for each in lexemes)
