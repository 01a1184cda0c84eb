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
from kvrelay.protocol.errors import CommandError
from kvrelay.protocol.tuning import Activity, StartProfile
from kvrelay.scheduler.step import StepPlan

_MEMORY_EVENTS = 100_000
_TORCH_ACTIVITIES = {"CPU": ProfilerActivity.CPU, "GPU": ProfilerActivity.CUDA}


class Profile:
    """One run of torch's profiler, which must be started and stopped on the thread that launches the steps.

    Each stage is recorded once: from its first step until it has had its number of steps, or the other stage comes.
    """

    def __init__(
        self, options: StartProfile, traces: Traces, runner: Callable[[], Runner], device: torch.device
    ) -> None:
        """`runner` is a getter, as a reference to the executor would keep memory alive that is to be released."""
        on_gpu = device.type == "cuda"
        self._activities = options.activities or frozenset[Activity](["CPU", "GPU"] if on_gpu else ["CPU"])
        if not on_gpu and (refused := self._activities & {"GPU", "CUDA_PROFILER"}):
            raise CommandError(f"it runs on a CPU, so it cannot record {' or '.join(sorted(refused))}")
        self._options, self._traces, self._runner, self._on_gpu = options, traces, runner, on_gpu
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

        self._pending.append(self._runner().between_steps(launch))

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
