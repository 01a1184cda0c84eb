"""Log formats: text and JSON lines. A record's `fields` can hold untrusted text, so their values are always quoted."""

import json
import logging
from datetime import UTC, datetime

from kvrelay.settings import LogFormat


class TextFormatter(logging.Formatter):
    def __init__(self, part: str) -> None:
        super().__init__(f"%(asctime)s {part.replace('%', '%%')}: %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return super().formatMessage(record) + "".join(f" {name}={value!r}" for name, value in fields.items())


class JsonFormatter(logging.Formatter):
    def __init__(self, part: str) -> None:
        super().__init__()
        self._part = part

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "part": self._part,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if exception := self.formatException(record.exc_info) if record.exc_info else record.exc_text:
            line["exception"] = exception
        return json.dumps(line, default=str)


def configure_logging(part: str, log_format: LogFormat = "text") -> None:
    """Sends kvrelay's log to standard error, with the process's name `part` on each line."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(part) if log_format == "json" else TextFormatter(part))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(log_format == "json")
    logging.getLogger("kvrelay").setLevel(logging.INFO)
