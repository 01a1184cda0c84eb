"""Weights that are not finite are found before they are written, and a backup undoes what was written."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.weights.loaded import WeightBackup
from kvrelay.protocol.errors import CheckpointError
from tests.support.models import random_model, save
from tests.support.weight_pairs import FAMILIES, LoadedEngine, loaded_weights, old_and_new

UP = "model.layers.0.mlp.up_proj.weight"
BAD = [
    (torch.nan, {}, "not finite"),
    (-torch.inf, {"quantization": "fp8"}, "not finite"),
    (70_000.0, {"dtype": "float16"}, "overflows torch.float16"),
    (-70_000.0, {"dtype": "float16", "quantization": "fp8"}, "overflows torch.float16"),
]


@pytest.mark.parametrize(("value", "settings", "cause"), BAD)
def test_one_bad_value_is_found_in_tensors_and_in_a_checkpoint(tmp_path, value, settings, cause):
    tensors = (model := random_model()).state_dict()
    save(model, tmp_path)
    all_ranks = [loaded_weights(tmp_path, Shard(rank, 2), **settings) for rank in range(2)]
    all_ranks[0].check_values(tensors.items())
    tensors[UP][-1, 3] = value  # in the second rank's part
    save_file(tensors, tmp_path / "model.safetensors")
    all_ranks[0].check_checkpoint_values(saved := find_checkpoint(str(tmp_path)))
    for check in (
        lambda: all_ranks[0].check_values(tensors.items()),
        lambda: all_ranks[1].check_checkpoint_values(saved),
    ):
        with pytest.raises(CheckpointError, match=f"{UP} .*{cause}"):
            check()


def test_a_value_is_held_to_the_nodes_type_and_an_unused_tensor_to_none(tmp_path):
    weights = loaded_weights(save(random_model(), tmp_path), Shard())
    large = torch.full(weights.shapes[UP], 1e30, dtype=torch.float64)
    weights.check_values([(UP, large), ("model.rotary_emb.inv_freq", torch.full([4], torch.nan))])
    with pytest.raises(CheckpointError, match=r"overflows torch\.float32"):
        weights.check_values([(UP, large * 1e30)])


@pytest.mark.gpu
def test_the_host_waits_for_a_gpu_once_for_many_tensors(tmp_path):
    weights = loaded_weights(save(model := random_model(), tmp_path), Shard())
    tensors = model.cuda().bfloat16().state_dict()
    tensors[UP][5, 3] = torch.nan
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits, pytest.raises(CheckpointError, match=UP):
            weights.check_values(tensors.items())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@pytest.mark.parametrize(("family", "ranks"), [("qwen3-tied", 2), ("gpt2", 1)])
def test_a_tied_head_is_compared_with_the_embedding(family, ranks, tmp_path):
    """On a GPU, the head is on the host and the embedding is not."""
    save(model := FAMILIES[family](tmp_path), tmp_path)
    last = loaded_weights(tmp_path, Shard(ranks - 1, ranks), dtype="bfloat16")
    head = model.lm_head.weight.detach().clone()
    for same in (head, head.bfloat16(), head.T.contiguous().T):
        last.as_tied_head("lm_head.weight", same).check()
    assert not last.as_tied_head("model.layers.61.shared_head.head.weight", head)
    head[-1, -1] += 0.1
    for other in (head, head[:, 1:]):
        with pytest.raises(CheckpointError, match=r"lm_head\.weight differs"):
            last.as_tied_head("lm_head.weight", other).check()


CASES = [("qwen3-tied", "fp8"), ("gemma3", "none"), ("deepseek-v3", "none")]
OTHERS = [pytest.param(family, "none", marks=pytest.mark.long) for family in FAMILIES if (family, "none") not in CASES]
ON_A_GPU = [pytest.param(*case, marks=pytest.mark.gpu) for case in [("llama", "fp8"), ("qwen3-moe", "fp8")]]


@pytest.mark.parametrize(("family", "quantization"), CASES + OTHERS + ON_A_GPU)
def test_a_backup_brings_back_the_same_answers(family, quantization, tmp_path):
    _, new = old_and_new(family, tmp_path)
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    ours = LoadedEngine(tmp_path / "old", quantization=quantization, dtype=dtype)
    before, backup = ours.outputs(), WeightBackup(ours.weights)
    ours.weights.check_checkpoint_values(find_checkpoint(str(tmp_path / "new")))
    ours.weights.check_values(new.state_dict().items())
    for name, tensor in 2 * [*new.state_dict().items()]:
        for canonical in ours.weights.names_set_by(name, tuple(tensor.shape), tensor.dtype):
            backup.add(canonical)
        ours.weights.write(name, tensor)
    assert not ours.outputs().equal(before)
    backup.restore()
    assert ours.outputs().equal(before)


def test_a_backup_gives_up_before_the_hosts_memory_runs_out(tmp_path):
    backup = WeightBackup(weights := loaded_weights(save(random_model(), tmp_path), Shard()))
    with patch("kvrelay.host.free_memory", return_value=5 * torch.Size(weights.shapes[UP]).numel()):
        backup.add(UP)
        assert backup.is_complete
        backup.add(UP.replace("up_", "gate_"))
    assert not backup.is_complete


def test_a_backup_of_many_small_tensors_reads_the_free_memory_once(tmp_path):
    backup = WeightBackup(weights := loaded_weights(save(random_model(), tmp_path), Shard()))
    with patch("kvrelay.host.free_memory", return_value=2**30) as free_memory:
        for name in weights.shapes:
            backup.add(name)
    assert (backup.is_complete, free_memory.call_count) == (True, 1)
