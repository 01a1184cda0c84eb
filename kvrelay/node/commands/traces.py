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
    def __init__(self, folder: Path, wanted: StartProfile, rank: int) -> None:
        self.files: list[str] = []
        self.share = b"" if wanted.merges else None
        self._label = f"{wanted.node} rank {rank}"
        self._stem = f"{wanted.name}-{re.sub(r'[^A-Za-z0-9_-]', '_', wanted.node)}-rank{rank}"
        self._folder, self._merged = folder, folder / f"{wanted.name}-merged.trace.json.gz"
        self._is_merging = False

    def add(self, stage: str, kind: str) -> Path:
        self.files.append(str(path := self._folder / f"{self._stem}{stage and '-'}{stage}.{kind}"))
        return path

    def write(self, stage: str, recorder: profile) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            recorder.export_chrome_trace(str(plain := Path(scratch, "trace.json")))
            text = plain.read_bytes()
        self.add(stage, "trace.json.gz").write_bytes(gzip.compress(text, 1))
        if self.share is not None:
            events = [self._ours(event, stage) for event in msgspec.json.decode(text, type=_Trace).trace_events]
            self.share += gzip.compress(msgspec.json.encode(events)[1:-1] + b",", 1) if events else b""

    def merge(self, data: bytes | None) -> str:
        with self._merged.open("ab" if self._is_merging else "wb") as file:
            if not self._is_merging:
                file.write(gzip.compress(b'{"traceEvents":['))
            file.write(gzip.compress(b'{"ph":"M","name":"end"}]}') if data is None else data)
        self._is_merging = data is not None
        return str(self._merged)

    def _ours(self, event: dict[str, Any], stage: str) -> dict[str, Any]:
        """Processes, devices and arrows are numbered alike in every trace."""
        event["pid"] = f"{self._label}: {event.get('pid', '')}"
        if "id" in event:
            event["id"] = f"{self._label} {stage} {event['id']}"
        if event.get("name") == "process_name":
            event["args"] = {"name": event["pid"]}
        return event
