"""Steps that are planned behind unverified draft tokens, for the tests of the kernels' tables."""

from functools import partial

import numpy as np
import torch

from kvrelay.engine.batch import HostBatch, MetadataPacker
from kvrelay.engine.kernels.device_tokens import apply_patches
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span, Unverified, settled

ACCEPTED = [0, 3, 0, 7, 1]  # by `Unverified.pending`


def plan_of(sequences, page_size, shared_pages=0):
    """Each sequence is (its position if nothing is accepted, its draft tokens, an index into `ACCEPTED`)."""
    sizes = [(start + max(ACCEPTED) + drafts) // page_size + 1 - shared_pages for start, drafts, _ in sequences]
    scattered = np.random.default_rng(0).permutation(shared_pages + sum(sizes)).astype(np.int32)
    (shared, *tables), plan = np.split(scattered, np.cumsum([shared_pages, *sizes[:-1]])), []
    for (start, drafts, pending), own in zip(sequences, tables, strict=True):
        pages, sampling = np.concatenate([shared, own]), SamplingParams(9, 1.0, seed=start)
        unverified = Unverified(pending, max(ACCEPTED)) if pending else None
        plan += [Span([0], start + n, pages, sampling, draft_round=n, unverified=unverified) for n in range(1 + drafts)]
    return plan


def moving_packer(builder, device):
    accepted = torch.tensor(ACCEPTED, dtype=torch.int32, device=device)
    return MetadataPacker([builder], device, partial(apply_patches, accepted))


def final_batch(batch):
    return HostBatch(settled(batch.spans, ACCEPTED.__getitem__), batch.page_size)
