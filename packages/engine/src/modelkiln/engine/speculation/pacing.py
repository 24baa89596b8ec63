"""How many guesses are worth checking, from what steps have really taken.

Time is counted in plain steps of the present batch. Speculation has an account: each step pays in
an allowance and the time that right guesses saved, and drafting and checking are paid out of it.
An answer starts with nothing, as it may end at any token, and nothing is tried that the balance
would not cover if every guess were wrong. So however bad the drafter and however short the answer,
it takes at most the allowance longer than plain decoding.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from math import inf
from statistics import median, median_low

_ALLOWANCE = 0.02
_TRIAL_STEPS = 64  # an answer's first, which pay in twice as much
_SAVINGS, _DEBT = 12.0, 32.0
_MARGIN = 1.02  # a tree must promise this speed-up
_TIMED_EVERY = 24  # steps: a machine's speed drifts, and a step slows as the context grows
_FORGET_EVERY = 64  # plain steps, so that a few slow timings do not rule trees out for ever
_HOPE = 0.25  # what a row costs until one is timed: low, so that it is tried
_MOST_ROWS = 255


class _Costs:
    """What extra rows add to a step, for one batch size."""

    def __init__(self, batch: int) -> None:
        self._batch, self._hope = batch, _HOPE / batch
        self._samples: deque[tuple[int, float]] = deque(maxlen=48)
        self._fit()

    def add(self, rows: int, cost: float) -> None:
        self._samples.append((rows, cost))
        self._fit()

    def forget(self) -> None:
        for _ in range((len(self._samples) + 1) // 2):
            self._samples.popleft()
        self._fit()

    def risk(self, rows: int, untimed: float) -> float:
        """What these rows may cost, as `table` is hopeful. `untimed` stands in for a row's."""
        row = untimed if self._timed is None else self._timed
        return max(self.table[rows], rows * min(row, 1 / self._batch))

    def _fit(self) -> None:
        """Kernels work in tiles, so a size's own timings count for more than the line."""
        slopes = [cost / rows for rows, cost in self._samples]
        self.row = median_low([self._hope, *slopes])
        self._timed = median(slopes) if slopes else None
        timed: dict[int, list[float]] = {}
        for rows, cost in self._samples:
            timed.setdefault(rows, [rows * self.row]).append(cost)
        self.table = [0.0]
        for rows in range(1, min(2 * max(timed, default=0) + 2, _MOST_ROWS) + 1):
            cost = median(timed[rows]) if rows in timed else rows * self.row
            self.table.append(max(cost, self.table[-1] + self._hope / 25))


class Pacer:
    def __init__(self, cost: float) -> None:
        """`cost` is the drafter's own estimate of one of its rows."""
        self._cost = cost
        self._pays = 0.0  # the recent gain of a step with a draft
        self._balance = 0.0
        self._steps = 0  # since the last answer began
        self._prompt_row = inf  # seconds, the least so far
        self._row = 0.0  # the same in plain steps, once they are timed
        self._batch = 1
        self._by_batch = {1: _Costs(1)}
        self._costs = self._by_batch[1]
        self._plain: deque[float] = deque(maxlen=3)  # seconds
        self._plain_steps = self._untimed = 0
        self._levels = deque([cost], maxlen=5)  # what a level of a tree has taken to draft

    @property
    def least_chance(self) -> float:
        """At which a path is worth drafting further."""
        level = median(self._levels) * (1 + max(self._pays, 0))
        return min(max(self._costs.row * self._batch + 1.5 * level, 0.01), 0.85)

    @property
    def promising(self) -> bool:
        """Whether the drafter has lately paid its way, and the allowance lets it keep up."""
        return self._pays > -0.05 and self._cost * self._row < 2 * _ALLOWANCE

    def restart(self, alone: bool) -> None:
        """Another sequence has begun, so a plain step takes another time."""
        self._plain.clear()
        self._balance, self._steps = 0.0 if alone else min(self._balance, 0.0), 0

    def room(self, batch: int, backlog: float) -> tuple[int, int]:
        """The rows and the depth that can be risked. Catching up takes `backlog` rows' time."""
        if batch != self._batch:
            self._batch, self._costs = batch, self._by_batch.get(batch) or _Costs(batch)
            self._by_batch[batch] = self._costs
            self._plain.clear()
        if len(self._plain) < 2 or self._untimed >= _TIMED_EVERY:
            return 0, 0
        row = self._row = min(self._prompt_row / median_low(self._plain), 1 / batch)
        level = min(median(self._levels), _SAVINGS / 2)
        funds, risk = self._balance - backlog * row, self._costs.risk
        sizes = range(1, len(self._costs.table))
        if not (depth := bisect_right(sizes, funds, key=lambda n: risk(n, row) + n * level)):
            return 0, 0
        return bisect_right(sizes, funds - depth * level, key=lambda n: risk(n, row)), depth

    def choose(self, chances: Iterable[float]) -> int:
        """How many of these guesses, likeliest first and within `room`, to check."""
        best, best_rate, tokens = 0, _MARGIN, 1.0
        for rows, chance in enumerate(chances, 1):
            tokens += chance / self._batch
            if (rate := tokens / (1 + self._costs.table[rows])) > best_rate:
                best, best_rate = rows, rate
        return best

    def prompt(self, seconds: float, rows: int) -> None:
        """A prompt shows at no risk what a row costs when arithmetic is the limit."""
        self._prompt_row = min(self._prompt_row, seconds / rows)

    def plain(self, seconds: float) -> None:
        self._pay(0.0)
        self._time_plain(seconds)

    def drafted(
        self, drafting: float, backlog: float, depth: int, seconds: float, rows: int, accepted: int
    ) -> None:
        """`drafting` seconds went before a step of `seconds` with `rows` guesses in it."""
        plain, row = median_low(self._plain), self._row
        drafting /= plain
        self._levels.append(max(drafting - backlog * row, 0.0) / max(depth, 1))
        # Past this bound the machine has probably stalled. If not, the bound soon grows.
        checking = min(seconds / plain - 1, 2 * self._costs.risk(rows, row) + 1)
        if rows:
            self._costs.add(rows, checking)
            self._untimed += 1
        elif drafting < _ALLOWANCE:
            checking = 0.0
            self._time_plain(seconds)
        else:  # the drafter has left the caches cold and the threads asleep
            self._untimed += 1
        gain = accepted / self._batch - drafting - checking
        self._pays += (gain - self._pays) / 16
        self._pay(gain)

    def _pay(self, gain: float) -> None:
        self._steps += 1
        allowance = _ALLOWANCE * (2 if self._steps <= _TRIAL_STEPS else 1)
        self._balance = max(-_DEBT, min(self._balance + allowance + gain, _SAVINGS))

    def _time_plain(self, seconds: float) -> None:
        self._plain.append(max(seconds, 1e-9))
        self._untimed = 0
        self._plain_steps += 1
        if self._plain_steps % _FORGET_EVERY == 0:
            self._costs.forget()
            self._levels.append(self._cost * self._batch)
