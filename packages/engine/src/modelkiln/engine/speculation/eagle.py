"""Drafting a tree with an EAGLE-3 head, in its own session and cache.

The head's row i brings the base's states at position i and token i + 1, and guesses token i + 2.
A row of the tree brings the head's own state instead.
"""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from operator import itemgetter
from pathlib import Path

import numpy as np
import numpy.typing as npt

from modelkiln.contract.errors import DamagedFileError, InputError, RunnerError, UnsupportedError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import _native
from modelkiln.engine.eagle.pairing import (
    BRANCHES,
    TOKEN_IDS,
    Needs,
    check_fit,
    table_lookup,
    tapped,
)
from modelkiln.engine.folders import DRAFT
from modelkiln.engine.plan import DRAFT_FOLDER, PLAN, WEIGHTS, Op, Plan, linear_bytes
from modelkiln.engine.runners.abi import NONE, PAGE_SLOTS, ROW, WANT_HIDDEN, WANT_LOGITS
from modelkiln.engine.sessions import open_session
from modelkiln.engine.speculation.drafter import ROOT, Budget, Node, States
from modelkiln.engine.speculation.trees import common_length
from modelkiln.engine.weights import read_weights

Floats = npt.NDArray[np.float32]
# A node that may be sent: its chance, the row that gave it, and its token.
Guess = tuple[float, int, int]

_MAX_DEPTH = 8
_ALL = WANT_LOGITS | WANT_HIDDEN
_FIRST_PAGE = array("i", [0])
_chance = itemgetter(0)


def with_taps(folder: Path, manifest: Manifest, plan: Plan) -> Plan:
    """The base's plan, giving the states that its draft reads."""
    needs = _needs(folder, manifest)
    with _checked_by_build(folder):
        return tapped(plan, needs)[0]


@contextmanager
def _checked_by_build(folder: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, UnsupportedError) as error:
        raise DamagedFileError(f"{folder} has changed since it was built. {error}") from error


def _token_ids(path: Path, draft: Plan, vocabulary: int) -> list[int]:
    ids: list[int] = np.fromfile(path, "<i4").tolist()
    ranked = [op.a.width for op in draft.ops if op.kind == "top_k" and op.a]
    if ranked != [len(ids)] or not all(0 <= token < vocabulary for token in ids):
        raise DamagedFileError(f"{path} does not fit the {PLAN} beside it. Build the draft again.")
    return ids


def _needs(folder: Path, manifest: Manifest) -> Needs:
    if not isinstance(options := manifest.options.get(DRAFT), dict):
        raise InputError(
            f"{folder} has no EAGLE draft. Build the model with --eagle-base, and its draft with "
            "--eagle-draft, into that folder."
        )
    return Needs.of(options, folder)


def _for_every_row(op: Op) -> bool:
    return op.kind != "select"


@dataclass
class _Run:
    """Pages for a sequence, and its tree right after it. They keep their keys for the next one."""

    pages: "array[int]"
    tokens: Sequence[int] = ()
    # The rows whose keys are there.
    start: int = 0
    end: int = 0


class EagleDrafter:
    name = "eagle"
    wants_states = True

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        base: Plan,
        base_weights: memoryview,
        runner: _native.Runner,
        threads: int,
    ) -> None:
        own, needs = folder / DRAFT_FOLDER, _needs(folder, manifest)
        plan = Plan.read(own / PLAN)
        with _checked_by_build(folder):
            check_fit(base, plan, needs)
        weights = read_weights(folder, manifest, f"{DRAFT_FOLDER}/{WEIGHTS}")
        self.cost = linear_bytes(takewhile(_for_every_row, plan.ops)) / linear_bytes(base.ops)
        self.token_ids = _token_ids(own / TOKEN_IDS, plan, needs.base_vocab_size)
        self.rows = plan.limits.max_draft_tree_size
        self.window = next(op.window for op in plan.ops if op.kind == "attention")
        self._hidden, self._branches = needs.hidden_size, plan.logits.width // 2
        order = tapped(base, needs)[1]
        self._order = None if order == sorted(order) else order

        room = base.limits.max_kv_cache_capacity + _MAX_DEPTH * BRANCHES
        size = -(-room // PAGE_SLOTS)
        pages = size * base.limits.max_batch_size
        self.idle = [_Run(array("i", range(at, at + size))) for at in range(0, pages, size)]
        self._session: _native.Session | None = open_session(
            own, plan, weights, runner, threads, self.rows, pages
        )
        self._table: _native.Session | None = open_session(
            folder, table_lookup(base), base_weights, runner, 1, self.rows, 1
        )
        self._lines = np.zeros((self.rows, 5 * self._hidden), np.float32)
        self._embeddings = np.empty((self.rows, self._hidden), np.float32)

    def begin(self, tokens: Sequence[int], states: States) -> "EagleDraft":
        """In the idle run of pages that already holds the most of these tokens."""
        shared = [common_length(run.tokens, tokens) for run in self.idle]
        most = max(shared)
        run = self.idle.pop(shared.index(most))
        run.end = min(run.end, max(most - 1, 0))
        return EagleDraft(self, tokens, states, run)

    def close(self) -> None:
        self._session = self._table = None

    def step(
        self, rows: list[bytes], indices: "array[int]", tokens: Sequence[int], states: Floats
    ) -> tuple[list[list[float]], Floats]:
        """For each row that wants them, its best shares and then their ids; and its new state.

        `states` are the base's or the draft's own, as their width tells.
        """
        assert self._session is not None and self._table is not None
        count, hidden = len(rows), self._hidden
        lookups = [
            ROW.pack(token, NONE, NONE, NONE, 0, 0, 0, 0, 0, 1, 0, 0, WANT_LOGITS, NONE)
            for token in tokens
        ]
        self._table.step(b"".join(lookups), _FIRST_PAGE, logits=self._embeddings.data)
        lines = self._lines[:count]
        lines[:, :hidden] = self._embeddings[:count]
        if states.shape[1] == hidden:
            lines[:, hidden:-hidden], lines[:, -hidden:] = 0, states
        else:
            if self._order:
                states = states.reshape(count, 3, hidden)[:, self._order].reshape(count, -1)
            lines[:, hidden:-hidden], lines[:, -hidden:] = states, 0
        wanted = count if states.shape[1] == hidden else 1
        best = np.empty((wanted, 2 * self._branches), np.float32)
        passed = np.empty((wanted, hidden), np.float32)
        self._session.step(
            b"".join(rows), indices, logits=best.data, hidden_in=lines.data, hidden_out=passed.data
        )
        return best.tolist(), passed


class EagleDraft:
    def __init__(
        self, drafter: EagleDrafter, tokens: Sequence[int], states: States, run: _Run
    ) -> None:
        self._drafter, self._tokens, self._states, self._run = drafter, tokens, states, run
        self._pages, self._first_slot = run.pages, run.pages[0] * PAGE_SLOTS

    def propose(self, budget: Budget) -> list[Node]:
        if len(self._tokens) < 2 or budget.nodes < 1 or budget.depth < 1:
            return []
        try:
            return self._grow(budget)
        except _native.Failure as failure:
            raise RunnerError(f"A step of the draft failed: {failure.args[1]}.") from None

    def end(self) -> None:
        self._run.tokens = list(self._tokens)
        self._drafter.idle.append(self._run)

    def _catch_up(self, end: int) -> tuple[list[list[float]], Floats]:
        """With one layer, a key depends on its own row alone, so what a window hides is skipped."""
        drafter, run = self._drafter, self._run
        oldest = max(end - drafter.window, 0) if drafter.window else 0
        if not run.start <= oldest <= run.end:
            run.start = run.end = oldest
        run.end = min(run.end, end - 1)
        for first in range(run.end, end, drafter.rows):
            last = min(first + drafter.rows, end)
            rows = [
                ROW.pack(
                    *(NONE, NONE, at - first, NONE, self._first_slot + at, at, at, at),
                    *(0, at + 1, 0, 0, _ALL if at == end - 1 else 0, NONE),
                )
                for at in range(first, last)
            ]
            tokens = self._tokens[first + 1 : last + 1]
            result = drafter.step(rows, self._pages, tokens, self._states(first, last))
        run.end = end
        return result

    def _grow(self, budget: Budget) -> list[Node]:
        """A level at a time. Only a node that is among the best so far gets children."""
        drafter, end = self._drafter, len(self._tokens) - 1
        best, states = self._catch_up(end)
        table = self._pages[: -(-end // PAGE_SLOTS)]
        # For each row so far, the root's first: its guess, and the slots of the path to it.
        grown: list[Guess] = [(1.0, ROOT, NONE)]
        paths: list[tuple[int, ...]] = [()]
        kept: list[Guess] = []
        floor, first, deepest = budget.chance, 0, min(budget.depth, _MAX_DEPTH)
        for depth in range(1, deepest + 1):
            level = self._children(best, grown, first, floor)
            kept = sorted(kept + level, key=_chance, reverse=True)[: budget.nodes]
            if len(kept) == budget.nodes:
                floor = kept[-1][0]
            # A child is no likelier than its parent, which must therefore be above the floor.
            level = [guess for guess in kept if guess[1] >= first and guess[0] > floor]
            level = level[: min(BRANCHES, drafter.rows)]
            if not level or depth == deepest:
                break
            rows, indices, at = [], table[:], end - 1 + depth
            states, first = states[[guess[1] - first for guess in level]], len(grown)
            for line, guess in enumerate(level):
                slot = self._first_slot + end + len(grown) - 1
                paths.append(path := (*paths[guess[1]], slot))
                grown.append(guess)
                seen = (0, end, len(indices), depth)
                rows.append(ROW.pack(NONE, NONE, line, NONE, slot, at, at, at, *seen, _ALL, NONE))
                indices.extend(path)
            best, states = drafter.step(rows, indices, [guess[2] for guess in level], states)
        # The sort is stable, so a parent comes before a child of equal chance.
        places = {guess: place for place, guess in enumerate(kept)}
        return [Node(token, places.get(grown[row], ROOT), chance) for chance, row, token in kept]

    def _children(
        self, best: list[list[float]], grown: list[Guess], first: int, floor: float
    ) -> list[Guess]:
        token_ids, count, children = self._drafter.token_ids, len(best[0]) // 2, []
        for row, line in enumerate(best, first):
            parent = grown[row][0]
            for branch in range(count):
                if not (chance := parent * min(line[branch], 1.0)) >= floor:
                    break
                children.append((chance, row, token_ids[int(line[count + branch])]))
        return children
