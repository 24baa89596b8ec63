"""Threads for what would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Workers:
    """Work waits on the loop and not in the pool, so that a cancelled request leaves nothing."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, name)
        self._free = asyncio.Semaphore(count)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        await self._free.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)
        running.add_done_callback(self._release)
        await asyncio.wait([running])  # which, if cancelled, leaves the thread its place
        return running.result()

    async def close(self) -> None:
        await asyncio.to_thread(self._pool.shutdown)

    def _release(self, ended: "asyncio.Future[T]") -> None:
        ended.exception()  # no one may be waiting for it
        self._free.release()
