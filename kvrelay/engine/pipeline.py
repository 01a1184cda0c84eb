"""Pipeline parallelism: the model runners of a node's stages, and the sends between them.

Every stage gets every step's plan at once, and starts on it when the activations of the stage before have come. So
consecutive steps are on different stages at the same time. The step loop runs on the last stage, which alone samples:
a step that is done there is done everywhere, and no result has to travel.
"""

import torch
from torch import Tensor, distributed

from kvrelay.engine.batch import ForwardBatch, HostBatch
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.layers.decoder import Decoder
from kvrelay.engine.model_forward import BandCallback, ModelForward
from kvrelay.engine.model_runner import LoadedModels, ModelRunner, PendingResult
from kvrelay.engine.models import Model
from kvrelay.engine.sizing import EngineSizes
from kvrelay.scheduler.step import DRAFT_BASE, InterStepOps, StepPlan, StepResult


class StageLinks:
    """A rank's links to its twins in the stages before and after it. The group's rank 0 is in the last stage.

    With NCCL every call only queues work, on one communicator for each pair of stages and one for broadcasts. Those
    cannot deadlock with each other or with tensor parallelism's: all ranks use them in the order of the steps, and a
    send waits only for a later stage, which never waits for what follows that send. gloo blocks, and sends nothing but
    host memory.
    """

    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        self._group, self._rank = group, group.rank()
        self.is_nccl = distributed.get_backend(group) == "nccl"
        self.broadcast_from_last(torch.zeros(1, device=device))  # NCCL allocates a communicator at its first use

    def receive(self, into: Tensor) -> None:
        landing = into if self.is_nccl or not into.is_cuda else torch.empty_like(into, device="cpu")
        distributed.recv(landing, group=self._group, group_src=self._rank + 1)
        into.copy_(landing)  # which does nothing if they are the same

    def send(self, x: Tensor) -> None:
        """The stream waits for the send, as torch allows no other process group to be used before that."""
        leaving = x if self.is_nccl else x.cpu()
        distributed.send(leaving.contiguous(), group=self._group, group_dst=self._rank - 1)

    def broadcast_from_last(self, x: Tensor) -> None:
        distributed.broadcast(x, group=self._group, group_src=0)


class StageRunner(ModelRunner):
    """The runner of the last stage, and what all stages have in common."""

    def __init__(self, models: LoadedModels, memory: KvMemory, sizes: EngineSizes, links: StageLinks) -> None:
        super().__init__(models.model, models.draft, memory, sizes, models.media_encoder)
        assert isinstance(models.model, Decoder)
        self._stage, self._activations, self._links = models.model.stage, models.model.activations, links

    @property
    def decodes_without_blocking(self) -> bool:
        return self._links.is_nccl and super().decodes_without_blocking

    def run_inter_step_ops(self, inter_step_ops: InterStepOps) -> PendingResult:
        result = super().run_inter_step_ops(inter_step_ops)
        if inter_step_ops.copies:  # the last stage frees their source pages, so it waits for the stages before it
            signal = torch.zeros(1, device=self.sizes.device)
            if not self._stage.is_first:
                self._links.receive(signal)
            if not self._stage.is_last:
                self._links.send(signal)
        return result

    def _run_target(self, host_batch: HostBatch, on_bands: BandCallback | None) -> Tensor:
        if any(span.is_proposed for span in host_batch.spans):
            self._links.broadcast_from_last(self._device_tokens[DRAFT_BASE:][: len(host_batch.spans)])
        if not self._stage.is_first:
            self._links.receive(self._activations.place_for(len(host_batch.tokens)))
        return super()._run_target(host_batch, on_bands)


class EarlyStageRunner(StageRunner):
    """The runner of a stage before the last. Its results are empty."""

    def __init__(self, models: LoadedModels, memory: KvMemory, sizes: EngineSizes, links: StageLinks) -> None:
        super().__init__(models, memory, sizes, links)
        self._target = _EarlyStageForward(models.model, memory, self._device_tokens, self._stage.tapped_layers)
        self.forwards = [self._target]

    def run_step(self, plan: StepPlan, on_bands: BandCallback | None) -> PendingResult:
        host_batch = self._host_batch(plan)
        self._links.send(self._run_target(host_batch, on_bands)[: len(host_batch.tokens)])
        return lambda: StepResult([])

    def run_inter_step_ops(self, inter_step_ops: InterStepOps) -> PendingResult:
        return super().run_inter_step_ops(InterStepOps(samples=[], copies=inter_step_ops.copies))


class _EarlyStageForward(ModelForward):
    """A pass that returns the activations for the next stage."""

    def __init__(self, model: Model, memory: KvMemory, device_tokens: Tensor, tapped_layers: tuple[int, ...]) -> None:
        super().__init__(model, memory.target_stores, device_tokens, device_tokens, saved_logits=torch.empty(0))
        self.samples, self._tapped_layers = False, tapped_layers

    def forward(self, batch: ForwardBatch, on_bands: BandCallback | None = None) -> Tensor:
        batch.layer_inputs = dict.fromkeys(self._tapped_layers)
        return super().forward(batch, on_bands)


def make_runner(models: LoadedModels, memory: KvMemory, sizes: EngineSizes) -> ModelRunner:
    if (pipeline := models.groups.pipeline) is None:
        return ModelRunner(models.model, models.draft, memory, sizes, models.media_encoder)
    return (EarlyStageRunner if pipeline.rank() else StageRunner)(
        models, memory, sizes, StageLinks(pipeline, sizes.device)
    )
