"""Ends a node whose step loop, device or ranks are stuck, so that its sequences move and it is started again."""

import faulthandler
import threading
import time
from collections.abc import Callable


def start_watchdog(heartbeat: Callable[[], int], seconds: int, on_death: Callable[[str], None]) -> None:
    """Ends a node whose step loop, device or ranks are stuck, so that it is restarted and its sequences are retried.

    It counts checks and not elapsed time, so it does not fire for a time in which the whole process was stopped.
    """

    def watch() -> None:
        last, misses = heartbeat(), 0
        while misses < seconds:
            time.sleep(1)
            last, misses = (now := heartbeat()), (misses + 1 if now == last else 0)
        faulthandler.dump_traceback()
        on_death(f"the step loop, a step or a rank has been stuck for {seconds} s (--watchdog-seconds)")

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
