"""Ends a node whose step loop, device or ranks are stuck, so that its sequences move and it is started again."""

import faulthandler
import threading
import time
from collections.abc import Callable


def start_watchdog(pulse: Callable[[], int], seconds: int, on_death: Callable[[str], None]) -> None:
    """Looks are counted and not timed, so time in which the whole process was stopped is not held against it."""

    def watch() -> None:
        last, misses = pulse(), 0
        while misses < seconds:
            time.sleep(1)
            last, misses = (now := pulse()), (misses + 1 if now == last else 0)
        faulthandler.dump_traceback()
        on_death(f"the step loop, a step or a rank has been stuck for {seconds} s (--watchdog-seconds)")

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
