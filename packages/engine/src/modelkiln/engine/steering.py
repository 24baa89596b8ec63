"""Answers that need their logits: for logprobs, or to draw a token after a bias or a grammar."""

import mmap
from array import array
from collections.abc import Set
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.engine import _native
from modelkiln.engine.options import Options
from modelkiln.engine.plan import Op, View
from modelkiln.engine.runners import abi
from modelkiln.engine.runners.abi import NONE
from modelkiln.engine.sequence import Generation, Scores

if TYPE_CHECKING:
    from modelkiln.engine.structured.constraint import Constraint

Logits = npt.NDArray[np.float32]

LEAST_LOGPROB = -9999.0  # JSON has no infinity
_RULED_OUT = np.float32(-1e30)
_ROW = abi.ROW.pack(NONE, NONE, 0, NONE, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0)


class Sampler:
    """A runner's sampler, for logits that come from outside it. Serves one call at a time."""

    def __init__(self, runner: _native.Runner, vocabulary: int) -> None:
        logits = View(0, 0, vocabulary)
        op, aligned = abi.pack_op(Op("hidden_in", out=logits)), mmap.mmap(-1, 1)  # for weights
        self._session = _native.Session(runner, op, (vocabulary,), aligned, logits, 1, 1, 0, 1)

    def draw(self, sequence: Generation, logits: Logits) -> int:
        indices = array("i", [0])
        record, line = sequence.sampler(indices), np.maximum(logits, _RULED_OUT)
        try:
            return self._session.step(_ROW, indices, record, hidden_in=line.data)[0]
        except _native.Failure as failure:
            raise RunnerError(f"The runner cannot choose a token: {failure.args[1]}.") from None


class Steered(Generation):
    """The step draws its token as for any other answer, and that stands unless a bias or a grammar
    has a say. So asking for logprobs never changes an answer.
    """

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        ends: Set[int],
        capacity: int,
        sampler: Sampler,
        constraint: "Constraint | None",
    ) -> None:
        super().__init__(prompt, options, ends, capacity)
        self.shares = options.prompt_logprobs is None  # cached pages hold no logits
        self._options, self._sampler, self._constraint = options, sampler, constraint
        bias = options.biases()
        self._biased = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        self._logits: Logits | None = None  # for the next token

    def first_scored(self) -> int:
        scored = len(self.prompt_scores)
        if self._options.prompt_logprobs is not None and scored < self.prompt_tokens - 1:
            return scored
        return len(self.tokens) - 1

    def score(self, start: int, logits: Logits) -> None:
        for at, line in enumerate(logits, start):
            if at == len(self.tokens) - 1:
                self._logits = line
            elif at == len(self.prompt_scores) and self._options.prompt_logprobs is not None:
                token = self.tokens[at + 1]
                self.prompt_scores.append(scores(line, token, self._options.prompt_logprobs))

    def accept(self, token: int) -> None:
        logits, self._logits = self._logits, None
        assert logits is not None
        if self.last == self.prompt_tokens:
            self._finish(NONE, "length")
            return
        try:
            token = self._choose(logits, token)
            if (count := self._options.logprobs) is not None:
                self.scores[len(self.tokens) - self.prompt_tokens] = scores(logits, token, count)
            super().accept(token)
            # Tokens that a grammar leaves no choice about share the next step, as a prompt's do.
            while self._constraint and count is None and not self.done:
                if (forced := self._constraint.forced(self.tokens)) is None:
                    break
                super().accept(forced)
        except ModelkilnError as error:
            self.error, self.done = error, True

    def _choose(self, logits: Logits, drawn: int) -> int:
        ids, bias = self._biased
        if len(ids):
            logits = logits.copy()
            logits[ids] += bias
        if self._constraint is None:
            return self._sampler.draw(self, logits) if len(ids) else drawn
        if (allowed := self._constraint.allowed(self.tokens)) is not None:
            return self._sampler.draw(self, np.where(allowed, logits, _RULED_OUT))
        if len(ids):
            drawn = self._sampler.draw(self, logits)
        while not self._constraint.permits(drawn):
            logits = logits.copy()
            logits[drawn] = _RULED_OUT
            drawn = self._sampler.draw(self, logits)
        return drawn


def scores(logits: Logits, token: int, count: int) -> Scores:
    """The token with its logprob, and then the `count` likeliest with theirs."""
    peak = logits.max()
    total = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    ids = [token]
    if count := min(count, len(logits)):
        found = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        ids += found[np.argsort(-logits[found], kind="stable")[:count]].tolist()
    # A model may take ids that it never predicts.
    values = (float(logits[each]) - total if each < len(logits) else LEAST_LOGPROB for each in ids)
    return [(each, max(LEAST_LOGPROB, value)) for each, value in zip(ids, values, strict=True)]
