"""The model runner, which computes a step, and the loading of the models that it runs."""

from collections.abc import Callable
from importlib import import_module
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from kvrelay.checkpoint.draft_heads import DraftHeadConfig, MTPConfig
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.batch import HostBatch
from kvrelay.engine.devices import download, explain_out_of_memory, read
from kvrelay.engine.expert_parallel.layer import find_exchange
from kvrelay.engine.expert_parallel.lockstep import Lockstep
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.layers.decoder import Decoder
from kvrelay.engine.layers.factory import LayerFactory, LoRALayerFactory
from kvrelay.engine.layers.ops import TORCH_OPS, Ops
from kvrelay.engine.layers.parallel import ParallelGroups, is_capturable
from kvrelay.engine.media_encoder import MediaEncoderRunner, load_media_encoder
from kvrelay.engine.model_forward import BandCallback, ModelForward
from kvrelay.engine.models import Model
from kvrelay.engine.sampling.deferred import DeferredSampler
from kvrelay.engine.sampling.logprobs import AuxOutputReader
from kvrelay.engine.sizing import EngineSizes
from kvrelay.engine.spec_decode.acceptance import accepted_counts
from kvrelay.engine.spec_decode.heads import BlockProposer, ChainProposer
from kvrelay.engine.spec_decode.proposer import DraftModelProposer, Proposer
from kvrelay.engine.spec_decode.verification import VerifyingForward
from kvrelay.engine.weights.loaded import LoadedWeights
from kvrelay.engine.weights.loader import WeightRegistry, open_weight_loader
from kvrelay.engine.weights.stage_names import learn_other_stages
from kvrelay.protocol.errors import StartupError, blaming
from kvrelay.scheduler.step import (
    ACCEPTED_BASE,
    DEFERRED_BASE,
    DRAFT_BASE,
    NO_TOKEN,
    NON_FINITE,
    InterStepOps,
    StepPlan,
    StepResult,
    is_proposed_ahead,
    settled,
)

PendingResult = Callable[[], StepResult]  # to be called once the device is done

_PROPOSERS: dict[str, type[Proposer]] = {"model": DraftModelProposer, "chain": ChainProposer, "block": BlockProposer}


class ModelRunner:
    """Computes steps, and the operations between them, on any device.

    No method waits for the device, unless a step `waits_for_acceptance`. A `StepExecutor` chooses the thread
    and the stream that they run on.
    """

    def __init__(
        self,
        model: Model,
        draft: Model | None,
        memory: KvMemory,
        sizes: EngineSizes,
        encoding: MediaEncoderRunner | None = None,
    ) -> None:
        self.sizes, self._model, self._memory, self.media_encoder = sizes, model, memory, encoding
        # Sampled tokens stay here for the next forward pass, so that they need no round trip to the host; see `Span`.
        device_tokens = torch.zeros(2 * ACCEPTED_BASE, dtype=torch.int32, device=sizes.device)
        self._device_tokens = device_tokens
        # float16 holds a bfloat16 logit exactly, with three more bits for a penalty, and samples as quickly.
        dtype = torch.float16 if sizes.precision.dtype.itemsize == 2 else torch.float32
        saved_logits = torch.empty(sizes.saved_logits_rows, model.config.vocab_size, dtype=dtype, device=sizes.device)
        self._deferred_sampler = DeferredSampler(
            saved_logits, device_tokens[DEFERRED_BASE:], model.ops.sample, sizes.draft_tokens
        )
        self._proposer: Proposer | None = None
        if draft and sizes.spec_config:
            proposer = _PROPOSERS[sizes.spec_config.proposer]
            self._proposer = proposer(draft, memory.draft_stores, device_tokens, model, sizes)
            self._target = self._proposer.target_forward(memory.target_stores, saved_logits)
        elif sizes.spec_config:
            self._target = VerifyingForward(
                model, memory.target_stores, device_tokens, saved_logits, sizes.draft_tokens
            )
        else:
            self._target = ModelForward(model, memory.target_stores, device_tokens, device_tokens, saved_logits)
        exchange = find_exchange(model.metadata_builders)
        self.lockstep = self._target.lockstep = Lockstep(exchange, sizes) if exchange else None
        self.forwards: list[ModelForward] = [self._target, *filter(None, [self._proposer])]
        self._is_movable = all(
            each.is_movable for forward in self.forwards for each in forward.packer.metadata_builders
        )

    @property
    def decodes_without_blocking(self) -> bool:
        return all(forward.model.supports_cuda_graph for forward in self.forwards)

    def waits_for_acceptance(self, plan: StepPlan) -> bool:
        """Whether the host must move this step by the draft tokens that the one before accepts."""
        if not (self.sizes.spec_config and any(span.unverified for span in plan)):
            return False
        return not self._is_movable or any(span.media for span in plan)

    def run_step(self, plan: StepPlan, on_bands: BandCallback | None) -> PendingResult:
        """Proposes any draft tokens, runs the forward pass and samples. An empty plan joins other replicas' step."""
        if self.lockstep and not plan:
            self.lockstep.join()
            return lambda: StepResult([])
        plan = self._movable(plan)
        if self._proposer and is_proposed_ahead(plan):
            self._proposer.report_bands(on_bands)
        elif self._proposer:
            self._proposer.propose(plan, on_bands)
        host_batch = self._host_batch(plan)
        states = self._run_target(host_batch, on_bands)
        tokens, readers = download(self._device_tokens[: len(plan)]), {}
        draft_tokens = self._download_draft_tokens(plan)
        for index, rows in host_batch.output_rows.items():
            first = int(host_batch.first_rows[index]) if host_batch.needs_all_rows else index
            readers[index] = AuxOutputReader(self._model, states[first : first + len(plan[index].tokens)], rows)

        def result() -> StepResult:
            failed = np.flatnonzero(tokens.numpy() == NO_TOKEN).tolist()
            failed += [index for index, reader in readers.items() if not reader.is_finite()]
            aux_outputs = {index: reader.aux_outputs() for index, reader in readers.items()}
            return StepResult(tokens.tolist(), aux_outputs, dict.fromkeys(failed, NON_FINITE), draft_tokens.tolist())

        return result

    def run_inter_step_ops(self, inter_step_ops: InterStepOps) -> PendingResult:
        """Copies the pages of forked sequences, and then does the deferred sampling. Or else proposes."""
        if self._proposer and (plan := inter_step_ops.proposal):
            self._proposer.propose(self._movable(plan), None)
            draft_tokens = self._download_draft_tokens(plan)
            return lambda: StepResult([], draft_tokens=draft_tokens.tolist())
        for store, (group, source, destination) in product(self._memory.stores, inter_step_ops.copies):
            if group == store.group:
                store.pages[:, :, destination] = store.pages[:, :, source]
        # A barrier: rank 0 frees the source pages once it is done, so every rank must be done by then.
        if inter_step_ops.copies:
            self._model.tp_group.all_reduce(torch.zeros(1, device=self.sizes.device))
        return self._deferred_sampler.sample(inter_step_ops.samples)

    def _host_batch(self, plan: StepPlan) -> HostBatch:
        host_batch = HostBatch(plan, self.sizes.page_size)
        if self.media_encoder:
            self.media_encoder.prepare(host_batch)
        return host_batch

    def _run_target(self, host_batch: HostBatch, on_bands: BandCallback | None) -> torch.Tensor:
        return self._target.run(host_batch, on_bands)

    def _movable(self, plan: StepPlan) -> StepPlan:
        if not self.waits_for_acceptance(plan):
            return plan
        accepted = read(accepted_counts(self._device_tokens)).numpy()
        return settled(plan, lambda pending: int(accepted[pending]))

    def _download_draft_tokens(self, plan: StepPlan) -> torch.Tensor:
        is_proposed = any(span.is_proposed for span in plan)
        return download(self._device_tokens[DRAFT_BASE:][: len(plan)]) if is_proposed else torch.zeros(0)


class LoadedModels(NamedTuple):
    """A rank's models. They outlive the KV memory and the executor, which are rebuilt when memory is released."""

    model: Model
    draft: Model | None
    media_encoder: MediaEncoderRunner | None
    weights: LoadedWeights  # those of the draft model are in `weights.draft`
    groups: ParallelGroups


def load_models(
    checkpoint: Checkpoint, draft: Checkpoint | None, sizes: EngineSizes, groups: ParallelGroups
) -> LoadedModels:
    """Loads this rank's shard of the target model, its media encoder, and the whole of any draft model."""
    registry, draft_registry = WeightRegistry(sizes.parallel.rank), WeightRegistry()
    draft = draft if sizes.is_last_stage else None
    draft_sizes = sizes.for_draft(draft.config) if draft else sizes
    with explain_out_of_memory(sizes.device):
        model = load_model(checkpoint, sizes, groups, registry)
        draft_model = _load_draft(draft, draft_sizes, draft_registry, model) if draft else None
        encoding = load_media_encoder(checkpoint, sizes, groups.tensor, registry)
    draft_weights = LoadedWeights(draft.config, draft_registry, draft_sizes) if draft else None
    return LoadedModels(
        model, draft_model, encoding, LoadedWeights(checkpoint.config, registry, sizes, draft_weights), groups
    )


def _load_draft(draft: Checkpoint, sizes: EngineSizes, registry: WeightRegistry, target: Model) -> Model:
    if not isinstance(draft.config, DraftHeadConfig):
        return load_model(draft, sizes, ParallelGroups(), registry)
    if type(target).forward is not Decoder.forward:
        raise StartupError(f"a draft head cannot read the hidden states of {target.config.model_type}")
    is_mtp = isinstance(draft.config, MTPConfig)
    with blaming("the MTP layer, which --draft-mtp none leaves out" if is_mtp else "--draft-model"):
        return load_model(draft, sizes, ParallelGroups(), registry, target)


def load_model(
    checkpoint: Checkpoint,
    sizes: EngineSizes,
    groups: ParallelGroups,
    registry: WeightRegistry | None = None,
    *build_arguments: Model,
) -> Model:
    """Builds this rank's shard of a model, with the code in `engine/models` that its config names."""
    build = import_module(f"kvrelay.engine.models.{checkpoint.config.code}").build
    factory = LoRALayerFactory if sizes.adapters else LayerFactory
    registry = registry or WeightRegistry(sizes.parallel.rank)
    parameters = sizes.parallel.rank_config(checkpoint.config).parameters // sizes.parallel.pp
    with open_weight_loader(checkpoint, sizes, registry, parameters) as loader:
        model: Model = build(factory(checkpoint, loader, _ops(sizes.device), groups, sizes), *build_arguments)
        if groups.gather_from_stages:
            learn_other_stages(registry, groups.gather_from_stages)
        registry.load_kv_scales(loader.source if checkpoint.files else None)
    model.supports_cuda_graph &= is_capturable(groups.data)
    torch.cuda.empty_cache()  # frees the tensors that the fused weights were built from
    return model


def _ops(device: torch.device) -> Ops:
    """Triton is slow to import, so only a node with a GPU imports the kernels."""
    if device.type == "cpu":
        return TORCH_OPS
    from kvrelay.engine.kernels.ops import TRITON_OPS

    return TRITON_OPS
