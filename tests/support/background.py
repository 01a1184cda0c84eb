"""Runs a server on a thread of the test's process."""

import asyncio
import threading
from contextlib import AsyncExitStack, contextmanager

import uvloop


@contextmanager
def in_background(server):
    """Gives the event loop, and what the asynchronous context manager `server` gives."""
    loop, stack = uvloop.new_event_loop(), AsyncExitStack()
    given = loop.run_until_complete(stack.enter_async_context(server))
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield loop, given
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
