"""Carries out the commands that profile one rank."""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path

import msgspec
import torch

from kvrelay.checkpoint.places import destination
from kvrelay.engine.runner import Runner
from kvrelay.node.commands.profiler import Profile
from kvrelay.node.commands.traces import Traces
from kvrelay.node.quarters import Quarters
from kvrelay.node.ranks.group import Group
from kvrelay.protocol.errors import CommandError
from kvrelay.protocol.tuning import (
    TRACE_PIECE_BYTES,
    AddToMerged,
    OfProfiles,
    PrepareProfile,
    Profiled,
    ReadShare,
    StartProfile,
)
from kvrelay.scheduler.step import StepPlan


class Profiles:
    """Executes the profiling commands on one rank."""

    def __init__(self, root: str | None, ranks: Group, quarters: Quarters, device: torch.device) -> None:
        self._root, self._ranks, self._quarters, self._device = root, ranks, quarters, device
        self._profile: Profile | None = None
        self._traces: Traces | None = None
        self._merge_data = b""

    def step(self, plan: StepPlan) -> AbstractContextManager[None]:
        return self._profile.step(plan) if self._profile and not self._profile.is_over else nullcontext()

    def prepare(self, _command: PrepareProfile) -> bytes:
        """Does ahead of time the slow import that the profiler would do on the step thread."""
        import_module("torch._inductor.config")
        return b""

    def start(self, options: StartProfile) -> None:
        """Starts a session, on the step loop's thread."""
        if self._profile and not self._profile.is_over:
            raise CommandError("it is being profiled already")
        self._runner()  # raises if the node has released its memory
        if options.folder or self._root:
            folder = Path(destination(options.folder or ".", self._root, "--profile-root", options.is_local))
            if not folder.is_absolute():
                raise CommandError("traces are written to a folder, and not to a URL")
            folder.mkdir(parents=True, exist_ok=True)
        else:
            folder = Path(tempfile.mkdtemp(prefix="kvrelay-profile-"))
        traces = Traces(folder, options, self._ranks.shard.rank)
        self._profile = Profile(options, traces, self._runner, self._device)
        self._traces, self._merge_data = traces, b""

    def stop(self, _command: object = None) -> None:
        """Stops the session, on the step loop's thread."""
        if self._profile:
            self._profile.stop()

    def carry_out(self, command: OfProfiles) -> bytes:
        match command:
            case ReadShare(offset):
                return self._merge_data[offset : offset + TRACE_PIECE_BYTES]
            case AddToMerged(data):
                return self._traces.merge(data).encode() if self._traces and not self._ranks.shard.rank else b""
        traces = self._ranks.together(self._await_traces)
        self._merge_data = b"".join(self._ranks.gather(traces.share or b""))
        files = [
            file for each in self._ranks.gather(msgspec.json.encode(traces.files)) for file in msgspec.json.decode(each)
        ]
        return msgspec.msgpack.encode(Profiled(files, None if traces.share is None else len(self._merge_data)))

    def _runner(self) -> Runner:
        return self._quarters.service.runner

    def _await_traces(self) -> Traces:
        profile, self._profile = self._profile, None
        if not (profile and self._traces):
            raise CommandError("it is not being profiled")
        profile.await_files()
        return self._traces
