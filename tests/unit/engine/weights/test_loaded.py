"""Weights that are updated in place, read back and offloaded. On a GPU, the CUDA graphs are captured before that."""

import copy
import gc
import weakref
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.kernels.linear import SplitKTiling
from kvrelay.engine.weights.loaded import TensorOffloader
from kvrelay.engine.weights.sources import NGRAM_HASH_TENSORS
from kvrelay.protocol.errors import CheckpointError, CommandError
from tests.support.engine import four_layers_of_the_8b
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import random_generic
from tests.support.fp8 import FP8, FP8_FORMATS, rounded, save_in_fp8
from tests.support.models import change_config, random_model, save
from tests.support.weight_pairs import BIASED, FAMILIES, GENERIC, LoadedEngine, assembled, loaded_weights, old_and_new

UP = "model.layers.0.mlp.up_proj.weight"
OURS = [family for family in FAMILIES if family not in (*GENERIC, "granite", "bamba")]  # interpreted, Mamba is slow


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    made = {}

    def pair(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            made[family] = *old_and_new(family, folder), folder
        return made[family]

    return pair


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_becomes_another_by_its_state_dict_by_loading_and_by_saved_tensors(family, pairs):
    old, new, folder = pairs(family)
    ours = LoadedEngine(folder / "old")
    before = ours.outputs()
    assert sorted(ours.write(new.state_dict())) == list(ours.weights.shapes)
    ours.assert_answers_as(new)
    after = ours.outputs()

    ours.weights.load_checkpoint(find_checkpoint(str(folder / "old")))
    ours.assert_answers_as(old)
    assert ours.outputs().equal(before)

    assert sorted(ours.write(load_file(folder / "new/model.safetensors"))) == list(ours.weights.shapes)
    assert ours.outputs().equal(after)
    if ours.models.media_encoder:
        assert after.equal(LoadedEngine(folder / "new").outputs())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ranks_give_back_what_was_written(family, pairs):
    _, new, folder = pairs(family)
    ranks = 1 if family in GENERIC else 4
    all_ranks = [loaded_weights(folder / "old", Shard(rank, ranks)) for rank in range(ranks)]
    for weights in all_ranks:
        assert weights.shapes == all_ranks[0].shapes
        for name, tensor in new.state_dict().items():
            weights.write(name, tensor)
    for name, tensor in load_file(folder / "new/model.safetensors").items():
        if not name.endswith(NGRAM_HASH_TENSORS):
            assert assembled(all_ranks, all_ranks[0].canonical_name(name)).equal(tensor), name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "deepseek-v3", "granite-experts"])
def test_an_update_is_quantized_as_at_start_up(family, dtype, pairs):
    _, new, folder = pairs(family)
    ours, fresh = (LoadedEngine(folder / each, quantization="fp8", dtype=dtype) for each in ("old", "new"))
    before = ours.logits()
    ours.write(new.state_dict())
    assert ours.logits().equal(fresh.logits())
    ours.weights.load_checkpoint(find_checkpoint(str(folder / "old")))
    assert ours.logits().equal(before)


def test_fp8_pieces_come_back_dequantized(pairs):
    _, new, folder = pairs("llama")
    all_ranks = [loaded_weights(folder / "new", Shard(rank, 2), quantization="fp8") for rank in range(2)]
    torch.testing.assert_close(assembled(all_ranks, UP), rounded(new.state_dict()[UP]))


@pytest.mark.parametrize(
    ("name", "quantization"), [("autofp8", "fp8"), ("channels", "fp8"), ("channels", "none"), ("deepseek", "none")]
)
def test_an_fp8_checkpoint_is_loaded_as_at_a_start(name, quantization, pairs, tmp_path):
    _, new, folder = pairs("llama")
    save_in_fp8(copy.deepcopy(new), tmp_path, *FP8_FORMATS[name])
    ours = LoadedEngine(folder / "old", quantization=quantization)
    ours.weights.load_checkpoint(find_checkpoint(str(tmp_path)))
    assert ours.logits().equal(LoadedEngine(tmp_path, quantization=quantization).logits())


@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8"}, {"max_loras": 1}], ids=["plain", "fp8", "adapters"])
@pytest.mark.parametrize("saved_in", [torch.float32, torch.bfloat16])
def test_a_partial_write_leaves_the_rest_and_keeps_nothing_of_the_callers(saved_in, settings, pairs, tmp_path):
    old, new, _ = pairs("llama")
    mixed = copy.deepcopy(old).to(saved_in)
    ours = LoadedEngine(save(mixed, tmp_path / "old"), **settings)
    some = {name: x.to(saved_in, copy=True) for name, x in new.state_dict().items() if "k_proj" in name or name == UP}
    mixed.load_state_dict(some, strict=False)
    ours.write(some)
    for tensor in some.values():
        tensor.zero_()
    assert ours.logits().equal(LoadedEngine(save(mixed, tmp_path / "mixed"), **settings).logits())


def test_random_weights_can_be_loaded_again(pairs):
    _, new, folder = pairs("llama")
    ours = LoadedEngine(folder / "old", load_format="dummy")
    before = ours.logits()
    ours.write(dict(new.named_parameters()))
    ours.assert_answers_as(new)
    ours.weights.load_checkpoint(find_checkpoint(str(folder / "old"), weights=False))
    assert ours.logits().equal(before)


def test_the_transformers_backend_loads_a_checkpoint_without_its_prefix(pairs, tmp_path):
    _, new, folder = pairs("gpt2")
    saved = load_file(save(new, tmp_path) / "model.safetensors")
    save_file({name.removeprefix("transformer."): x for name, x in saved.items()}, tmp_path / "model.safetensors")
    change_config(tmp_path, use_cache=False, attn_pdrop=0.5)
    ours = LoadedEngine(folder / "old")
    ours.weights.load_checkpoint(find_checkpoint(str(tmp_path)))
    ours.assert_answers_as(new)


def test_which_weights_a_tensor_sets_and_why_it_is_refused(pairs):
    tied, experts = (loaded_weights(pairs(family)[2] / "old", Shard()) for family in ("qwen3-tied", "mixtral"))
    assert "lm_head.weight" not in tied.shapes
    assert tied.names_set_by("lm_head.weight", (600, 64), torch.float32) == []
    assert tied.names_set_by("model.rotary_emb.inv_freq", (16,), torch.float32) == []
    assert tied.names_set_by(f"language_model.{UP}", (96, 64), torch.float16) == [UP]
    assert experts.names_set_by("model.layers.1.mlp.experts.down_proj", (4, 64, 96), torch.bfloat16) == [
        f"model.layers.1.block_sparse_moe.experts.{n}.w2.weight" for n in range(4)
    ]
    for name, tensor, complaint in [
        ("model.layers.2.mlp.up_proj.weight", torch.zeros(96, 64), "has no weight model.layers.2"),
        (UP, torch.zeros(64, 96), r"has shape \(64, 96\), but the config implies \(96, 64\)"),
        (UP, torch.zeros(96, 64, dtype=torch.int32), "integer weights"),
        (UP, torch.zeros(96, 64, dtype=FP8), "without its scales"),
    ]:
        with pytest.raises(CheckpointError, match=complaint):
            tied.write(name, tensor)
    with pytest.raises(CommandError, match="has no weight nothing"):
        tied.pieces("nothing")


@pytest.mark.parametrize(
    ("config", "tensors", "complaint"),
    [
        ({"rms_norm_eps": 0.1}, {}, "`rms_norm_eps` 0.1"),
        ({"max_position_embeddings": 100}, {}, "only 100 tokens|`rope`"),
        ({}, {"lm_head.weight": None}, "lack lm_head.weight"),
        ({}, {"lm_head.weight": torch.zeros(601, 64)}, r"has shape \(601, 64\)"),
        ({}, {"lm_head.weight": torch.zeros(600, 64, dtype=FP8)}, "lack lm_head.weight_scale"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(config, tensors, complaint, pairs, tmp_path):
    old, new, folder = pairs("llama")
    change_config(save(new, tmp_path), **config)
    saved = load_file(tmp_path / "model.safetensors") | tensors
    save_file({name: x for name, x in saved.items() if x is not None}, tmp_path / "model.safetensors")
    ours = LoadedEngine(folder / "old")
    for attempt in (ours.weights.check_checkpoint, ours.weights.load_checkpoint):
        with pytest.raises(CheckpointError, match=complaint):
            attempt(find_checkpoint(str(tmp_path)))
    ours.assert_answers_as(old)


def test_on_the_transformers_backend_every_config_field_must_be_equal(pairs, tmp_path):
    save(random_generic("gpt2", scale_attn_by_inverse_layer_idx=False), tmp_path)
    with pytest.raises(CheckpointError, match="`scale_attn_by_inverse_layer_idx` False, and not True"):
        loaded_weights(pairs("gpt2")[2] / "old", Shard()).check_checkpoint(find_checkpoint(str(tmp_path)))


def test_a_window_that_never_slides_is_no_difference(tmp_path):
    model = random_model("mistral", sliding_window=24)
    ours = LoadedEngine(save(model, tmp_path), max_model_len=20)
    assert ours.models.model.config.sliding_window is None
    ours.weights.load_checkpoint(find_checkpoint(str(tmp_path)))
    ours.assert_answers_as(model)


@pytest.mark.parametrize("family", ["llama", "deepseek-v3", "granite-experts", "olmoe"])
def test_a_dropped_executor_frees_its_pool_and_a_second_one_answers_alike(family, pairs):
    ours = LoadedEngine(pairs(family)[2] / "old")
    before, pool = ours.logits(), weakref.ref(ours.memory.target_stores[0].pages.untyped_storage())
    del ours.executor, ours.memory
    gc.collect()
    assert pool() is None
    ours.weights.offload(), ours.weights.restore(), ours.start()
    assert ours.logits().equal(before)


def test_offloading_keeps_views_and_goes_on_after_running_out_of_memory():
    tensors = [torch.randn(4, 6), torch.randn(50).bfloat16()]
    view, expected = tensors[0][1:, ::2], copy.deepcopy(tensors)
    offloading = TensorOffloader([*tensors, view])
    offloading.offload()
    assert [x.untyped_storage().nbytes() for x in tensors] == [0, 0]

    def scarce(storage, size, resize=torch.UntypedStorage.resize_):
        if size == 96:
            raise torch.OutOfMemoryError
        return resize(storage, size)

    with patch.object(torch.UntypedStorage, "resize_", scarce), pytest.raises(torch.OutOfMemoryError):
        offloading.restore()
    assert offloading.is_offloaded
    offloading.restore()
    assert not offloading.is_offloaded
    assert all(map(torch.equal, [*tensors, view], [*expected, expected[0][1:, ::2]]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests above do it on the GPU")
@pytest.mark.parametrize(
    "family", ["qwen3-moe", *(pytest.param(x, marks=pytest.mark.long) for x in OURS if x != "qwen3-moe")]
)
def test_captured_cuda_graphs_see_updated_weights(family, pairs):
    _, new, folder = pairs(family)
    with as_on_a_gpu():
        ours = LoadedEngine(folder / "old")
        ours.write(new.state_dict())
        ours.assert_answers_as(new)
        ours.start()
        ours.assert_answers_as(new)
    for name, tensor in load_file(folder / "new/model.safetensors").items():
        assert assembled([ours.weights], ours.weights.canonical_name(name)).equal(tensor), name


@pytest.mark.long
def test_interleaved_gates_are_written_in_place(tmp_path):
    with patch.dict(FAMILIES, wide=lambda _: random_model(**BIASED, intermediate_size=128, num_hidden_layers=1)):
        _, new = old_and_new("wide", tmp_path)
    tiling = patch(
        "kvrelay.engine.kernels.linear.splitk_tiling",
        lambda x, max_splits: None if len(x) % 64 else SplitKTiling(64, 1),
    )
    with as_on_a_gpu(), tiling:
        ours = LoadedEngine(tmp_path / "old", dtype="float16")
        ours.write(new.state_dict())
        assert ours.logits().equal(LoadedEngine(tmp_path / "new", dtype="float16").logits())
    assert assembled([ours.weights], UP).equal(new.state_dict()[UP].half().float())


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_large_weights_are_written_with_little_memory_and_offloaded(quantization, tmp_path):
    tensors = four_layers_of_the_8b("llama", tmp_path).state_dict()
    settings = {"dtype": "bfloat16", "quantization": quantization, "max_loras": 1}
    expected = LoadedEngine(tmp_path, **settings).logits()
    ours = LoadedEngine(tmp_path, draft=save(random_model(), tmp_path / "draft"), load_format="dummy", **settings)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    ours.write(tensors)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**29
    assert ours.logits().equal(expected)

    del ours.executor, ours.memory
    gc.collect()
    held = torch.cuda.memory_allocated()
    ours.weights.offload()
    assert held - torch.cuda.memory_allocated() > (0.75 if quantization == "fp8" else 1) * sum(
        x.nbytes for x in tensors.values()
    )
    for weights in (ours.weights, ours.weights.draft):
        with pytest.raises(CommandError, match="offloaded"):
            weights.pieces(UP)
    ours.weights.restore(), ours.start()
    assert ours.logits().equal(expected)
