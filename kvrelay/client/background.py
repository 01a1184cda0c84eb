"""The thread that does an engine's I/O, so that callers may be on any thread, with or without an event loop."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from kvrelay.protocol.errors import RequestError

T = TypeVar("T")

_SHUT_DOWN = "the engine has been shut down"


class Background:
    """The event loop that does an engine's I/O, on its own thread, so that any thread or loop may call it.

    A local cluster is started from this thread too, because the kernel kills it when the thread that started it ends.
    """

    def __init__(self) -> None:
        self.exits = AsyncExitStack()  # unwound on the thread, after all work has been cancelled
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._lock, self._is_open, self._pid = threading.Lock(), True, os.getpid()
        self._thread = threading.Thread(target=self._run, name="kvrelay-engine", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._pid:
            work.close()
            raise RequestError("an engine does not survive a fork; join its cluster with Engine(url=...)")
        with self._lock:
            if self._is_open:
                return asyncio.run_coroutine_threadsafe(self._until_closed(work), self._loop)
        work.close()
        raise RequestError(_SHUT_DOWN, 503)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def awaited(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector calls on any thread
            self._thread.join()

    async def _until_closed(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await work
        except asyncio.CancelledError:
            if self._closing.is_set():
                raise RequestError(_SHUT_DOWN, 503) from None
            raise

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._live())

    async def _live(self) -> None:
        async with self.exits:
            await self._closing.wait()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
