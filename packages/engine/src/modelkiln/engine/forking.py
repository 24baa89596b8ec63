"""Locks that a fork waits for, so that a child never inherits half a step and a held lock."""

import os
import threading
from _thread import LockType
from contextlib import ExitStack
from weakref import WeakSet

_registry = threading.Lock()
_locks: WeakSet[LockType] = WeakSet()
_held = ExitStack()


def fork_safe_lock() -> LockType:
    lock = threading.Lock()
    with _registry:
        _locks.add(lock)
    return lock


def _hold_all() -> None:
    _held.enter_context(_registry)
    for lock in list(_locks):
        _held.enter_context(lock)


def _release_all() -> None:
    _held.pop_all().close()


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
