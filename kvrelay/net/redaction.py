"""Keeps exceptions' messages out of the log where they may quote a client, as a `KeyError` or a parser's error does."""

import logging
import re
import traceback


def redact_exception(record: logging.LogRecord) -> bool:
    """A log filter that leaves only the frames and types of a traceback, unless the log level is `debug`."""
    error = record.exc_info and record.exc_info[1]
    if not error or logging.getLogger("kvrelay").isEnabledFor(logging.DEBUG):
        return True
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.insert(0, error)
        error = error.__cause__ or error.__context__
    record.exc_info, record.exc_text = None, "\n".join(map(_without_message, chain))
    if record.name == "asyncio":  # which goes on to show a task's exception, or a callback's arguments
        record.msg, record.args = re.split(r"[\n(<]", record.getMessage())[0], ()
    return True


def _without_message(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
