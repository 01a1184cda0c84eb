"""The bar that a large batch shows on a terminal or in a notebook."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

LARGE = 32  # prompts

_shown = threading.Lock()  # two bars would draw over each other


@contextmanager
def progress(prompts: int) -> Iterator[Callable[[], None]]:
    """Shows a bar for a large batch, on a terminal or in a notebook. Yields the function to call after each prompt."""
    if prompts < LARGE or not (console := _console()) or not _shown.acquire(blocking=False):
        yield lambda: None
        return
    try:
        columns = "Prompts", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
        with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
            task = bar.add_task("", total=prompts)
            yield lambda: bar.advance(task)
    finally:
        _shown.release()


def _console() -> Console | None:
    console = Console(stderr=True)
    if console.is_jupyter:  # rich's own way there needs ipywidgets, and a notebook redraws a line as a terminal does
        return Console(force_jupyter=False, force_terminal=True, force_interactive=True)
    return console if console.is_interactive else None
