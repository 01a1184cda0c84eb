"""The tensor-parallel code on NCCL and under CUDA graphs, in a group of one rank, as NCCL wants a card for each."""

import gc
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch import distributed

from kvrelay.checkpoint.config import Shard
from kvrelay.engine.layers.parallel import ParallelGroups, TensorParallelGroup
from kvrelay.node.rank_group import RankGroup
from tests.support.engine import assert_bfloat16_is_as_close_as_transformers, four_layers_of_the_8b
from tests.support.in_process_nodes import assert_equals_transformers
from tests.support.models import random_model, save

pytestmark = pytest.mark.gpu


@pytest.fixture
def nccl():
    """Every model that is loaded gets a group. Afterwards, graphs must have captured its collectives, and run."""
    seen = Counter()

    def counted(owner, name):
        original = getattr(owner, name)

        def call(*arguments, **options):
            seen[name, torch.cuda.is_current_stream_capturing()] += 1
            return original(*arguments, **options)

        return patch.object(owner, name, call)

    def group(*_):
        return TensorParallelGroup(Shard(), distributed.new_group(backend="nccl"))

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    with (
        patch.object(RankGroup, "new_model_groups", lambda *_: ParallelGroups(group())),
        patch("tests.support.engine.TensorParallelGroup", group),
        counted(distributed, "all_reduce"),
        counted(distributed, "all_gather"),
        counted(torch.cuda.CUDAGraph, "replay"),
    ):
        yield
    gc.unfreeze()
    gc.collect()  # NCCL waits for the graphs that use a communicator before it destroys that
    distributed.destroy_process_group()
    print(dict(seen))
    assert seen["all_reduce", True] and seen["all_gather", True] and seen["replay", False]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_float32_answers_equal_transformers_across_a_hand_off(nccl, family, tmp_path):
    assert_equals_transformers(model := random_model(family), save(model, tmp_path))


def test_layers_of_full_size_are_as_close_in_bfloat16(nccl, tmp_path):
    assert_bfloat16_is_as_close_as_transformers(four_layers_of_the_8b("llama", tmp_path), tmp_path)
