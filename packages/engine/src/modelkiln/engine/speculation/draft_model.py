"""A smaller model as the drafter. It follows its likeliest token, and offers the runners-up too."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modelkiln.contract.errors import InputError, LimitError, RunnerError
from modelkiln.engine import _native
from modelkiln.engine.plan import PLAN, WEIGHTS, Plan, linear_bytes
from modelkiln.engine.prompts import table_size
from modelkiln.engine.request import ONNXRUNTIME
from modelkiln.engine.runners.abi import NONE, PAGE_SLOTS, WANT_LOGITS
from modelkiln.engine.scheduler import step_rows
from modelkiln.engine.sequence import Sequence as Lane
from modelkiln.engine.sessions import decoder_manifest, open_session
from modelkiln.engine.speculation.drafter import ROOT, Budget, Node, States
from modelkiln.engine.speculation.trees import common_length, likeliest
from modelkiln.engine.step import Step
from modelkiln.engine.text.tokenizer import Tokenizer
from modelkiln.engine.weights import read_weights

_BRANCHES = 4


class DraftModel:
    wants_states = False

    def __init__(
        self,
        folder: Path,
        base: Plan,
        tokenizer: Tokenizer | None,
        runner: _native.Runner,
        threads: int,
    ) -> None:
        manifest = decoder_manifest(folder)
        if manifest.options.get("backend") == ONNXRUNTIME:
            raise InputError(f"{folder} runs in onnxruntime, but a draft must be a native engine.")
        manifest.check_sizes(folder, [PLAN, WEIGHTS])
        manifest.check_content(folder, PLAN)
        plan = Plan.read(folder / PLAN)
        _check_vocabulary(folder, plan, base, tokenizer)
        self.name = folder.resolve().name
        self.cost = max(linear_bytes(plan.ops), 1) / max(linear_bytes(base.ops), 1)
        self.capacity = min(
            base.limits.max_kv_cache_capacity,
            plan.limits.max_kv_cache_capacity,
            plan.long_rope_after or plan.limits.max_kv_cache_capacity,
        )
        self._rows, self._table = step_rows(plan.limits), table_size(plan)
        self._logits = np.empty(plan.logits.width, np.float32)
        # Each open draft has a run of pages. An ended one's stay filled, for a prompt like its own.
        pages, lanes = -(-self.capacity // PAGE_SLOTS), base.limits.max_batch_size
        self.idle = [Lane([]) for _ in range(lanes)]
        for number, lane in enumerate(self.idle):
            lane.pages = array("i", range(number * pages, (number + 1) * pages))
        weights = read_weights(folder, manifest)
        self._session: _native.Session | None = open_session(
            folder, plan, weights, runner, threads, pages=lanes * pages
        )

    def begin(self, tokens: Sequence[int], states: States) -> "_Draft":
        lane = max(self.idle, key=lambda lane: common_length(lane.tokens, tokens))
        self.idle.remove(lane)
        return _Draft(self, lane, tokens)

    def close(self) -> None:
        self._session = None

    def next_tokens(self, lane: Lane, tokens: Sequence[int]) -> list[tuple[int, float]]:
        """Add tokens to the lane. Returns the likeliest to follow, with their probabilities."""
        assert self._session is not None
        lane.tokens += [token if token < self._table else 0 for token in tokens]
        while lane.cached < len(lane.tokens):
            step, start = Step(), lane.cached
            end = min(len(lane.tokens), start + self._rows)
            step.add(lane, end - 1, 0, NONE)
            lane.cached = end - 1
            step.add(lane, end, WANT_LOGITS, NONE)
            lane.cached = start
            try:
                self._session.step(b"".join(step.rows), step.indices, None, self._logits.data)
            except _native.Failure as failure:
                raise RunnerError(f"The draft model failed: {failure.args[1]}.") from None
            lane.cached = end
        logits = self._logits
        if not np.isfinite(logits.max()):
            raise RunnerError("The draft model failed: its logits are not finite.")
        # Few tokens are within reach of the best, and the rest add nothing to the sum.
        near = np.flatnonzero(logits >= logits.max() - 10)
        weights = np.exp(logits[near] - logits.max())
        count = min(_BRANCHES, len(near))
        best = np.argpartition(-weights, count - 1)[:count]
        best = best[np.argsort(-weights[best], kind="stable")]
        return list(zip(near[best].tolist(), (weights[best] / weights.sum()).tolist(), strict=True))


class _Draft:
    def __init__(self, model: DraftModel, lane: Lane, tokens: Sequence[int]) -> None:
        self._model, self._lane, self._tokens = model, lane, tokens
        self._sure = 0  # the lane's tokens that are known to be the sequence's

    def propose(self, budget: Budget) -> list[Node]:
        model, lane, tokens = self._model, self._lane, self._tokens
        if len(tokens) > model.capacity:
            raise LimitError(
                f"The draft model holds only {model.capacity:,} tokens. If it can take more, "
                "build it with a larger --max-kv-cache-capacity."
            )
        sure = min(self._sure, len(tokens) - 1)
        sure += common_length(lane.tokens[sure : lane.cached], tokens[sure:-1])
        lane.cached = self._sure = sure
        del lane.tokens[sure:]
        nodes: list[Node] = []
        new, tip, chance = tokens[sure:], ROOT, 1.0
        for _ in range(min(budget.depth, model.capacity + 1 - len(tokens))):
            found = model.next_tokens(lane, new)
            self._sure = len(tokens)
            tip, parent = len(nodes), tip
            nodes += [Node(token, parent, chance * share) for token, share in found]
            new, chance = [nodes[tip].token], nodes[tip].chance
            if chance < budget.chance or sum(n.chance >= chance for n in nodes) >= budget.nodes:
                break
        return likeliest(nodes, budget.nodes)

    def end(self) -> None:
        self._model.idle.append(self._lane)


def _check_vocabulary(folder: Path, plan: Plan, base: Plan, tokenizer: Tokenizer | None) -> None:
    own = Tokenizer.load(folder)
    if own is not None and tokenizer is not None:
        # Sizes of one family differ in their added tokens, which a draft can do without.
        if own.vocabulary() == tokenizer.vocabulary():
            return
        problem = "has another tokenizer than the model"
    elif plan.logits.width == base.logits.width:
        return
    else:
        problem = f"has {plan.logits.width:,} tokens, and the model {base.logits.width:,}"
    raise InputError(f"The draft {folder} {problem}. Use a smaller model of the same family.")
