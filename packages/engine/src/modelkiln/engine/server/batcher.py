"""The one thread that runs the engine, and how its tokens reach the event loop.

The engine's threads fill every core, so whatever else runs during a step delays it. The loop is
therefore woken as seldom as a reader allows, and once for all the requests that have news.
"""

import asyncio
import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from modelkiln.engine.admission import Admitted
from modelkiln.engine.driving import Driver
from modelkiln.engine.results import Piece
from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.streaming import Stream


class Job:
    """One request's choices. The thread adds to `unread`, and the loop takes from it."""

    def __init__(self, prompts: Sequence[Admitted], n: int, streamed: bool) -> None:
        self.prompts, self.n, self.streamed = prompts, n, streamed
        self.choices = len(prompts) * n
        self.unfinished = self.choices
        self.streams: dict[int, Stream] = {}  # by the choice's index, once it has a slot
        self.unread: deque[tuple[int, Piece]] = deque()
        self.news = asyncio.Event()
        self.error: Exception | None = None
        self.dropped = False
        self.first_token: float | None = None  # on time.monotonic


@dataclass(slots=True)
class _Running:
    job: Job
    index: int
    stream: Stream
    begun: bool = False


@dataclass(slots=True)
class Tally:
    prompt: int = 0
    cached: int = 0
    generated: int = 0


@dataclass(slots=True)
class _News:
    jobs: set[Job] = field(default_factory=set)
    due: float = 0.0  # on time.monotonic


class Batcher:
    """Made on the event loop, whose thread alone calls its methods."""

    def __init__(self, driver: Driver, interval: float) -> None:
        self.tokens = Tally()
        self.failed = False
        self._driver, self._interval = driver, interval
        self._slots = driver.limits.max_batch_size
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition(threading.Lock())
        self._closed: ApiError | None = None
        self._waiting: OrderedDict[tuple[Job, int], None] = OrderedDict()  # choices, in order
        self._running: list[_Running] = []
        self._news = _News()
        self._thread = threading.Thread(target=self._run, name="decoding", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed is not None:
                job.error = self._closed
                job.news.set()
                return
            self._waiting.update(((job, index), None) for index in range(job.choices))
            self._changed.notify()

    def drop(self, job: Job) -> None:
        """Its places in the queue are free at once, and its slots after the present step."""
        job.dropped = True
        if job.unfinished:
            with self._changed:
                for index in range(job.choices):
                    self._waiting.pop((job, index), None)

    async def close(self) -> None:
        """Whatever is unfinished fails, after the present step."""
        self._close(ApiError("The server is shutting down.", status=503))
        await asyncio.to_thread(self._thread.join)

    def _close(self, reason: ApiError) -> None:
        with self._changed:
            self._closed = self._closed or reason
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._admit():
                self._driver.step()
                self._running = [each for each in self._running if self._collect(each)]
                self._tell()
                while not self._running and self._driver.step():
                    pass  # frees the last pages
        except BaseException:
            logging.getLogger("modelkiln").exception("The engine failed.")
            self.failed = True
            self._close(ApiError("The engine failed. See the server's log.", status=500))
        with self._changed:
            jobs = [*(job for job, _ in self._waiting), *(each.job for each in self._running)]
            self._waiting.clear()
        assert self._closed is not None
        for job in jobs:
            self._fail(job, self._closed)
        self._tell()

    def _admit(self) -> bool:
        """Sleeps until there is something to step. False once closed."""
        with self._changed:
            while not (self._running or self._waiting or self._closed):
                self._changed.wait()
            if self._closed is not None:
                return False
            count = min(len(self._waiting), self._slots - len(self._running))
            starting = [self._waiting.popitem(last=False)[0] for _ in range(count)]
        for job, index in starting:
            prompt, choice = divmod(index, job.n)
            try:
                job.streams[index] = self._driver.start(job.prompts[prompt], choice)
                self._running.append(_Running(job, index, job.streams[index]))
            except Exception as error:
                self._fail(job, error)
        return True

    def _collect(self, running: _Running) -> bool:
        """Hand over what the step made for one choice. Returns whether it goes on."""
        job, stream, news = running.job, running.stream, self._news
        try:
            while not job.dropped and stream.ready:
                piece = next(stream)
                if not running.begun:
                    self._begin(running)
                self.tokens.generated += len(piece.token_ids)
                job.unread.append((running.index, piece))
                if job.streamed:
                    news.jobs.add(job)
                if piece.finish_reason is not None:
                    job.unfinished -= 1
                    if job.streamed or not job.unfinished:
                        news.jobs.add(job)
                        news.due = 0.0
                    return False
        except Exception as error:
            self._fail(job, error)
        if job.dropped:
            stream.close()
        return not job.dropped

    def _begin(self, running: _Running) -> None:
        job, running.begun = running.job, True
        job.first_token = job.first_token or time.monotonic()
        if job.streamed:
            self._news.due = 0.0
        prompt, choice = divmod(running.index, job.n)
        if not choice:
            self.tokens.prompt += len(job.prompts[prompt].ids)
            self.tokens.cached += running.stream.cached_tokens

    def _fail(self, job: Job, error: Exception) -> None:
        job.error, job.dropped = job.error or error, True
        self._news.jobs.add(job)
        self._news.due = 0.0

    def _tell(self) -> None:
        news = self._news
        if news.jobs and (time.monotonic() >= news.due or not self._running):
            self._news = _News(due=time.monotonic() + self._interval)
            self._loop.call_soon_threadsafe(_wake, news.jobs)


def _wake(jobs: set[Job]) -> None:
    for job in jobs:
        job.news.set()
