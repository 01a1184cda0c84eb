"""The files of one rank's profile, and its share of the trace that is merged over all nodes and ranks.

Pieces of gzip can be joined as they are. So each rank compresses its own events, and nobody parses another's.
"""

import gzip
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from torch.profiler import profile

from kvrelay.protocol.tuning import StartProfile


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[dict[str, Any]]


class Traces:
    """The trace files of one rank, and its share of the trace that is merged over all nodes and ranks.

    Gzip streams can be concatenated. So each rank compresses its own events, and nobody parses another rank's.
    """

    def __init__(self, folder: Path, options: StartProfile, rank: int) -> None:
        self.files: list[str] = []
        self.share = b"" if options.merges else None
        self._label = f"{options.node} rank {rank}"
        self._stem = f"{options.name}-{re.sub(r'[^A-Za-z0-9_-]', '_', options.node)}-rank{rank}"
        self._folder, self._merged = folder, folder / f"{options.name}-merged.trace.json.gz"
        self._is_merging = False

    def add(self, stage: str, kind: str) -> Path:
        """Names a new file, and lists it in `files`."""
        self.files.append(str(path := self._folder / f"{self._stem}{stage and '-'}{stage}.{kind}"))
        return path

    def write(self, stage: str, recorder: profile) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            recorder.export_chrome_trace(str(plain := Path(scratch, "trace.json")))
            text = plain.read_bytes()
        self.add(stage, "trace.json.gz").write_bytes(gzip.compress(text, 1))
        if self.share is not None:
            events = [self._labelled(event, stage) for event in msgspec.json.decode(text, type=_Trace).trace_events]
            self.share += gzip.compress(msgspec.json.encode(events)[1:-1] + b",", 1) if events else b""

    def merge(self, data: bytes | None) -> str:
        """Appends compressed events to the merged trace, or ends it if `data` is None. Returns its path."""
        with self._merged.open("ab" if self._is_merging else "wb") as file:
            if not self._is_merging:
                file.write(gzip.compress(b'{"traceEvents":['))
            file.write(gzip.compress(b'{"ph":"M","name":"end"}]}') if data is None else data)
        self._is_merging = data is not None
        return str(self._merged)

    def _labelled(self, event: dict[str, Any], stage: str) -> dict[str, Any]:
        """The event with this rank's name in its ids, as every trace numbers processes, devices and flows alike."""
        event["pid"] = f"{self._label}: {event.get('pid', '')}"
        if "id" in event:
            event["id"] = f"{self._label} {stage} {event['id']}"
        if event.get("name") == "process_name":
            event["args"] = {"name": event["pid"]}
        return event
