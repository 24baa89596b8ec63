"""How many guesses are worth checking, from what steps have really taken.

Time is counted in plain steps of the present batch. Speculation has an account: each step pays in
an allowance and the time that right guesses saved, and drafting and checking are paid out of it.
Nothing is tried that the balance would not cover if every guess were wrong. So however bad the
drafter, an answer takes about the allowance and a step or so longer than plain decoding.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from statistics import median, median_low

_ALLOWANCE = 0.02
_OPENING = 1.0  # the most that an answer inherits, or half as much again from a drafter that pays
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
        self.feared = 2 * self._hope  # what a row is risked at; it outlasts forgotten timings
        self._samples: deque[tuple[int, float]] = deque(maxlen=48)
        self._fit()

    def add(self, rows: int, cost: float) -> None:
        self._samples.append((rows, cost))
        self._fit()

    def forget(self) -> None:
        for _ in range((len(self._samples) + 1) // 2):
            self._samples.popleft()
        self._fit()

    def _fit(self) -> None:
        """Kernels work in tiles, so a size's own timings count for more than the line."""
        slopes = [cost / rows for rows, cost in self._samples]
        self.row = median_low([self._hope, *slopes])
        if slopes:
            self.feared = min(max(median(slopes), 0.0), 1 / self._batch)
        timed: dict[int, list[float]] = {}
        for rows, cost in self._samples:
            timed.setdefault(rows, [rows * self.row]).append(cost)
        self.table = [0.0]
        for rows in range(1, min(2 * max(timed, default=0) + 2, _MOST_ROWS) + 1):
            cost = median(timed[rows]) if rows in timed else rows * self.row
            self.table.append(max(cost, self.table[-1] + self._hope / 25))
        self.risks = [max(cost, rows * self.feared) for rows, cost in enumerate(self.table)]


class Pacer:
    def __init__(self, cost: float) -> None:
        """`cost` is the drafter's own estimate of one of its rows."""
        self._cost = cost
        self.pays = 0.0  # the recent gain of a step with a draft
        self._balance = _OPENING
        self._batch = 1
        self._by_batch = {1: _Costs(1)}
        self._costs = self._by_batch[1]
        self._plain: deque[float] = deque(maxlen=3)  # seconds
        self._plain_steps = self._untimed = 0
        self._levels = deque([cost], maxlen=5)  # what a level of a tree has taken to draft

    @property
    def least_chance(self) -> float:
        """At which a path is worth drafting further."""
        level = median(self._levels) * (1 + max(self.pays, 0))
        return min(max(self._costs.row * self._batch + 1.5 * level, 0.01), 0.85)

    def restart(self, alone: bool) -> None:
        """Another sequence has begun, so a plain step takes another time."""
        self._plain.clear()
        if alone:
            self._balance = min(max(self._balance, 0.0), _OPENING * (1.5 if self.pays > 0.1 else 1))

    def room(self, batch: int, backlog: float) -> tuple[int, int]:
        """The rows and the depth that can be risked. Catching up takes `backlog` rows' time."""
        if batch != self._batch:
            self._batch, self._costs = batch, self._by_batch.get(batch) or _Costs(batch)
            self._by_batch[batch] = self._costs
            self._plain.clear()
        if len(self._plain) < 2 or self._untimed >= _TIMED_EVERY:
            return 0, 0
        table, funds = self._costs.risks, self._balance - self._catching_up(backlog)
        level, depth = min(median(self._levels), _SAVINGS / 2), 0
        while depth + 1 < len(table) and table[depth + 1] + (depth + 1) * level <= funds:
            depth += 1
        return bisect_right(table, funds - depth * level) - 1 if depth else 0, depth

    def choose(self, chances: Iterable[float]) -> int:
        """How many of these guesses, likeliest first and within `room`, to check."""
        best, best_rate, tokens = 0, _MARGIN, 1.0
        for rows, chance in enumerate(chances, 1):
            tokens += chance / self._batch
            if (rate := tokens / (1 + self._costs.table[rows])) > best_rate:
                best, best_rate = rows, rate
        return best

    def plain(self, seconds: float) -> None:
        self._balance = min(self._balance + _ALLOWANCE, _SAVINGS)
        self._time_plain(seconds)

    def drafted(
        self, drafting: float, backlog: float, depth: int, seconds: float, rows: int, accepted: int
    ) -> None:
        """`drafting` seconds went before a step of `seconds` with `rows` guesses in it."""
        plain = median_low(self._plain)
        drafting /= plain
        self._levels.append(max(drafting - self._catching_up(backlog), 0.0) / max(depth, 1))
        # Past this bound the machine has probably stalled. If not, the bound soon grows.
        checking = min(seconds / plain - 1, 2 * self._costs.risks[rows] + 1)
        if rows:
            self._costs.add(rows, checking)
            self._untimed += 1
        elif drafting < _ALLOWANCE:
            checking = 0.0
            self._time_plain(seconds)
        else:  # the drafter has left the caches cold and the threads asleep
            self._untimed += 1
        gain = accepted / self._batch - drafting - checking
        self.pays += (gain - self.pays) / 16
        self._balance = max(-_DEBT, min(self._balance + _ALLOWANCE + gain, _SAVINGS))

    def _catching_up(self, backlog: float) -> float:
        return backlog * self._costs.feared

    def _time_plain(self, seconds: float) -> None:
        self._plain.append(max(seconds, 1e-9))
        self._untimed = 0
        self._plain_steps += 1
        if self._plain_steps % _FORGET_EVERY == 0:
            self._costs.forget()
            self._levels.append(self._cost * self._batch)
