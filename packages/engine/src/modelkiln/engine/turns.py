"""Taking turns at a session."""

import os
import threading
from _thread import LockType
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from modelkiln.engine.forking import fork_safe_lock

_FORGOTTEN_S = 0.1  # a fork or an interrupt can end a turn without waking anyone


class Turns:
    """Whoever releases `lock` calls `wake`.

    Threads that want a token do not queue for the lock. It is not fair, so one could sit there on
    a token that another thread's step has already made.
    """

    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.sleepers: deque[LockType] = deque()
        self.urgent: list[int] = []  # the process of each thread that is in `first`

    def taken(self) -> bool:
        return self.lock.locked() or (bool(self.urgent) and os.getpid() in self.urgent)

    def wait(self) -> None:
        """Sleep until the present turn ends."""
        alarm = threading.Lock()
        alarm.acquire()
        self.sleepers.append(alarm)
        if self.taken():
            alarm.acquire(timeout=_FORGOTTEN_S)

    def wake(self) -> None:
        with suppress(IndexError):
            for _ in range(len(self.sleepers)):
                self.sleepers.popleft().release()

    @contextmanager
    def first(self) -> Iterator[None]:
        """Take the next turn, ahead of any further step."""
        self.urgent.append(process := os.getpid())
        try:
            with self.lock:
                yield
        finally:
            self.urgent.remove(process)
            self.wake()
