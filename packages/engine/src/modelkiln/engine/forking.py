"""What keeps a forked child from inheriting half a step, a held lock, or threads that are gone."""

import os
import threading
from _thread import LockType
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

_registry = threading.Lock()
_locks: WeakSet[LockType] = WeakSet()
_held = ExitStack()

# What holds threads of onnxruntime's that are in this process. In a child it starts empty.
own_sessions: WeakSet[Any] = WeakSet()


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


def _abandon_sessions() -> None:
    """A child never frees its parent's sessions: it would wait for their threads."""
    for session in own_sessions:
        import ctypes  # onnxruntime has loaded it

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    own_sessions.clear()


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
os.register_at_fork(after_in_child=_abandon_sessions)
