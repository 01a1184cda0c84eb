"""Records some of a rank's steps with torch's profiler, which must be started and stopped on the steps' own thread."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from kvrelay.engine.runner import Runner
from kvrelay.node.commands.traces import Traces
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.tuning import Activity, StartProfile
from kvrelay.scheduler.step import StepPlan

_MEMORY_EVENTS = 100_000
_KINDS = {"CPU": ProfilerActivity.CPU, "GPU": ProfilerActivity.CUDA}


class Profile:
    """Each stage is recorded once: from its first step until it has had its share, or the other stage comes."""

    def __init__(
        self, wanted: StartProfile, traces: Traces, runner: Callable[[], Runner], device: torch.device
    ) -> None:
        """It must not keep the runner, and with it memory that is to be released."""
        on_gpu = device.type == "cuda"
        self._activities = wanted.activities or frozenset[Activity](["CPU", "GPU"] if on_gpu else ["CPU"])
        if not on_gpu and (refused := self._activities & {"GPU", "CUDA_PROFILER"}):
            raise StartupError(f"it runs on a CPU, so it cannot record {' or '.join(sorted(refused))}")
        self._wanted, self._traces, self._runner, self._on_gpu = wanted, traces, runner, on_gpu
        self._to_skip, self._left = wanted.skipped_steps, 0
        self._stages = {"prefill", "decode"} if wanted.by_stage else {""}
        self._stage: str | None = None
        self._recording, self._writer = ExitStack(), ThreadPoolExecutor(1, "trace")
        self._errands: list[Future[None]] = []

    @property
    def is_over(self) -> bool:
        return not self._stages and self._stage is None

    @contextmanager
    def step(self, plan: StepPlan) -> Iterator[None]:
        tokens = sum(len(span.tokens) for span in plan)
        kind = "prefill" if tokens > len(plan) else "decode"
        self._to_skip -= 1
        if self._to_skip < 0 and (stage := kind if self._wanted.by_stage else "") != self._stage:
            self._switch(stage if stage in self._stages else None)
        if self._stage is None:
            yield
            return
        label = record_function(f"{kind} step of {len(plan)} spans and {tokens} tokens")
        self._in_step(label.__enter__)
        yield
        self._in_step(partial(label.__exit__, None, None, None))
        self._left -= 1
        if not self._left:
            self._switch(None)

    def stop(self) -> None:
        self._stages.clear()
        self._switch(None)

    def await_files(self) -> None:
        """After `stop`, on another thread."""
        while self._errands:
            self._errands.pop(0).result()

    def _switch(self, stage: str | None) -> None:
        if self._stage is not None:
            self._in_step(self._recording.close)
        self._stage, self._left = stage, self._wanted.steps
        if stage is not None:
            self._stages.remove(stage)
            self._in_step(partial(self._record, stage))

    def _in_step(self, work: Callable[[], object]) -> None:
        def launch() -> Callable[[], None]:
            try:
                work()
            except RuntimeError as error:  # a profile must not end the node
                self._errands.append(self._writer.submit(_fail, error))
            return lambda: None

        self._errands.append(self._runner().between_steps(launch))

    def _record(self, stage: str) -> None:
        stack, activities, wanted = self._recording, self._activities, self._wanted
        if "MEM" in activities and self._on_gpu:
            torch.cuda.memory._record_memory_history(max_entries=_MEMORY_EVENTS)
            stack.callback(torch.cuda.memory._record_memory_history, None)
            stack.callback(_dump_memory, self._traces.add(stage, "memory.pickle"))
        if "CUDA_PROFILER" in activities:
            stack.enter_context(torch.cuda.profiler.profile())
        kinds = [kind for name, kind in _KINDS.items() if name in activities]
        if kinds or ("MEM" in activities and not self._on_gpu):
            options = {"with_stack": wanted.with_stack, "record_shapes": wanted.record_shapes}
            recorder = profile(activities=kinds or [_KINDS["CPU"]], profile_memory="MEM" in activities, **options)  # type: ignore[arg-type]
            stack.callback(lambda: self._errands.append(self._writer.submit(self._traces.write, stage, recorder)))
            stack.enter_context(recorder)


def _dump_memory(path: Path) -> None:
    torch.cuda.memory._dump_snapshot(str(path))


def _fail(error: Exception) -> None:
    raise StartupError(f"the profiler has failed: {error}")
