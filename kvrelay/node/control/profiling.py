"""Profiling of one rank: traces of its steps from torch's profiler."""

import gzip
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from kvrelay.checkpoint.files import allowed_destination
from kvrelay.engine.executor import StepExecutor
from kvrelay.node.rank_group import RankGroup
from kvrelay.protocol.commands import (
    TRACE_PIECE_BYTES,
    Activity,
    AppendToMergedTrace,
    PrepareProfile,
    ProfileCommand,
    ProfileResult,
    ReadTraceShare,
    StartProfile,
)
from kvrelay.protocol.errors import CommandError
from kvrelay.scheduler.step import StepPlan

_MEMORY_EVENTS = 100_000
_TORCH_ACTIVITIES = {"CPU": ProfilerActivity.CPU, "GPU": ProfilerActivity.CUDA}


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[dict[str, Any]]


class TraceFiles:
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


class ProfileSession:
    """One run of torch's profiler, which must be started and stopped on the thread that launches the steps.

    Each stage is recorded once: from its first step until it has had its number of steps, or the other stage comes.
    """

    def __init__(
        self, options: StartProfile, traces: TraceFiles, executor: Callable[[], StepExecutor], device: torch.device
    ) -> None:
        """`executor` is a getter, as a reference would keep memory alive that is to be released."""
        on_gpu = device.type == "cuda"
        self._activities = options.activities or frozenset[Activity](["CPU", "GPU"] if on_gpu else ["CPU"])
        if not on_gpu and (refused := self._activities & {"GPU", "CUDA_PROFILER"}):
            raise CommandError(f"it runs on a CPU, so it cannot record {' or '.join(sorted(refused))}")
        self._options, self._traces, self._executor, self._on_gpu = options, traces, executor, on_gpu
        self._to_skip, self._steps_left = options.skipped_steps, 0
        self._stages = {"prefill", "decode"} if options.by_stage else {""}
        self._stage: str | None = None
        self._recording, self._writer = ExitStack(), ThreadPoolExecutor(1, "trace")
        self._pending: list[Future[None]] = []

    @property
    def is_over(self) -> bool:
        return not self._stages and self._stage is None

    @contextmanager
    def step(self, plan: StepPlan) -> Iterator[None]:
        """The context in which a step is launched. It starts and stops the recording as needed."""
        if self.is_over:
            yield
            return
        tokens = sum(len(span.tokens) for span in plan)
        kind = "prefill" if tokens > len(plan) else "decode"
        self._to_skip -= 1
        if self._to_skip < 0 and (stage := kind if self._options.by_stage else "") != self._stage:
            self._switch(stage if stage in self._stages else None)
        if self._stage is None:
            yield
            return
        label = record_function(f"{kind} step of {len(plan)} spans and {tokens} tokens")
        self._on_step_thread(label.__enter__)
        yield
        self._on_step_thread(partial(label.__exit__, None, None, None))
        self._steps_left -= 1
        if not self._steps_left:
            self._switch(None)

    def stop(self) -> None:
        self._stages.clear()
        self._switch(None)

    def await_files(self) -> None:
        """Waits until the traces are written. Called after `stop`, and not on the step loop's thread."""
        while self._pending:
            self._pending.pop(0).result()

    def _switch(self, stage: str | None) -> None:
        if self._stage is not None:
            self._on_step_thread(self._recording.close)
        self._stage, self._steps_left = stage, self._options.steps
        if stage is not None:
            self._stages.remove(stage)
            self._on_step_thread(partial(self._record, stage))

    def _on_step_thread(self, work: Callable[[], object]) -> None:
        def launch() -> Callable[[], None]:
            try:
                work()
            except RuntimeError as error:  # a failure of the profiler must not end the node
                self._pending.append(self._writer.submit(_fail, error))
            return lambda: None

        self._pending.append(self._executor().run_between_steps(launch))

    def _record(self, stage: str) -> None:
        stack, activities, options = self._recording, self._activities, self._options
        if "MEM" in activities and self._on_gpu:
            torch.cuda.memory._record_memory_history(max_entries=_MEMORY_EVENTS)
            stack.callback(torch.cuda.memory._record_memory_history, None)
            stack.callback(_dump_memory, self._traces.add(stage, "memory.pickle"))
        if "CUDA_PROFILER" in activities:
            stack.enter_context(torch.cuda.profiler.profile())
        kinds = [kind for name, kind in _TORCH_ACTIVITIES.items() if name in activities]
        if kinds or ("MEM" in activities and not self._on_gpu):
            recorder = profile(
                activities=kinds or [_TORCH_ACTIVITIES["CPU"]],
                profile_memory="MEM" in activities,
                with_stack=options.with_stack,
                record_shapes=options.record_shapes,
            )
            stack.callback(lambda: self._pending.append(self._writer.submit(self._traces.write, stage, recorder)))
            stack.enter_context(recorder)


def _dump_memory(path: Path) -> None:
    torch.cuda.memory._dump_snapshot(str(path))


def _fail(error: Exception) -> None:
    raise CommandError(f"the profiler has failed: {error}")


class RankProfiler:
    """Executes the profiling commands on one rank."""

    def __init__(
        self, root: str | None, ranks: RankGroup, executor: Callable[[], StepExecutor], device: torch.device
    ) -> None:
        self._root, self._ranks, self._executor, self._device = root, ranks, executor, device
        self.session: ProfileSession | None = None  # sees each step, from the start of a profile until its stop
        self._traces: TraceFiles | None = None
        self._merge_data = b""

    def prepare(self, _command: PrepareProfile) -> bytes:
        """Does ahead of time the slow import that the profiler would do on the step thread."""
        import_module("torch._inductor.config")
        return b""

    def start(self, options: StartProfile) -> None:
        """Starts a session, on the step loop's thread."""
        if self.session and not self.session.is_over:
            raise CommandError("it is being profiled already")
        self._executor()  # raises if the node has released its memory
        if options.folder or self._root:
            folder = Path(allowed_destination(options.folder or ".", self._root, "--profile-root", options.is_local))
            if not folder.is_absolute():
                raise CommandError("traces are written to a folder, and not to a URL")
            folder.mkdir(parents=True, exist_ok=True)
        else:
            folder = Path(tempfile.mkdtemp(prefix="kvrelay-profile-"))
        traces = TraceFiles(folder, options, self._ranks.rank)
        self.session = ProfileSession(options, traces, self._executor, self._device)
        self._traces, self._merge_data = traces, b""

    def stop(self, _command: object = None) -> None:
        """Stops the session, on the step loop's thread."""
        if self.session:
            self.session.stop()

    def execute(self, command: ProfileCommand) -> bytes:
        match command:
            case ReadTraceShare(offset):
                return self._merge_data[offset : offset + TRACE_PIECE_BYTES]
            case AppendToMergedTrace(data):
                return self._traces.merge(data).encode() if self._traces and not self._ranks.rank else b""
        traces = self._ranks.run_on_all(self._await_traces)
        self._merge_data = b"".join(self._ranks.all_gather(traces.share or b""))
        files_by_rank = self._ranks.all_gather(msgspec.json.encode(traces.files))
        files = [file for each in files_by_rank for file in msgspec.json.decode(each)]
        return msgspec.msgpack.encode(ProfileResult(files, None if traces.share is None else len(self._merge_data)))

    def _await_traces(self) -> TraceFiles:
        session, self.session = self.session, None
        if not (session and self._traces):
            raise CommandError("it is not being profiled")
        session.await_files()
        return self._traces
