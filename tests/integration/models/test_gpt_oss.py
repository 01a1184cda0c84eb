"""gpt-oss against `transformers`, in 32 bits and with MXFP4 experts under their published names."""

import pytest
import torch

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.families import read_fields
from kvrelay.checkpoint.quantization import MXFP4
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.weights.save_sharded import save_sharded
from kvrelay.protocol.errors import CheckpointError, CommandError
from tests.support.engine import assert_logits_equal, errors, logits_by_step, reference_logits, steps_of_every_kind
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import random_gpt_oss
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import change_config, fresh_prompt, greedy, save
from tests.support.quantized import FP8, change_tensors, save_in_mxfp4
from tests.support.weight_pairs import LoadedEngine, assembled, loaded_weights

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize("write", [save_in_mxfp4, pytest.param(save, marks=pytest.mark.long)])
def test_logits_and_answers_equal_transformers(write, tmp_path):
    model = random_gpt_oss()
    assert_logits_equal(model, write(model, tmp_path))
    assert_equals_transformers(model, tmp_path, step_tokens=40)


@pytest.mark.long
def test_preempted_answers_equal_transformers(tmp_path):
    model, prompts = random_gpt_oss(), [fresh_prompt(30) for _ in range(3)]
    harness = InProcessNodes(save(model, tmp_path), kv_tokens=160, tail_pages=40, reserved_decode_tokens=0)
    assert [answer.tokens for answer in harness.generate(prompts, 60)] == [greedy(model, each, 60) for each in prompts]
    assert harness.decode.counters.retractions > 0


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees that the padding holds anything
def test_answers_on_the_gpu_path_equal_transformers(tmp_path):
    model, prompt = random_gpt_oss(sliding_window=6, hidden_size=224, num_local_experts=3), fresh_prompt(11)
    save_in_mxfp4(model, tmp_path)
    with as_on_a_gpu():
        harness = InProcessNodes(tmp_path, max_sequences=1, step_tokens=8, kv_tokens=128, page_size=4)
        assert harness.generate([prompt], 3)[0].tokens == greedy(model, prompt, 3)
        assert assembled([loaded_weights(tmp_path, None)], f"{DOWN}.weight").equal(model.get_parameter(DOWN).mT)


@pytest.mark.parametrize("flags", [{}, {"quantization": "fp8"}], ids=["plain", "fp8"])
def test_an_update_takes_square_experts_as_transformers_holds_them(flags, tmp_path):
    old, new = (random_gpt_oss(seed=seed, intermediate_size=64) for seed in (0, 1))
    ours, fresh = LoadedEngine(save(old, tmp_path / "old"), **flags), LoadedEngine(save(new, tmp_path / "new"), **flags)
    before = ours.logits()
    assert sorted(ours.write(new.state_dict())) == list(ours.weights.shapes)
    assert ours.logits().equal(fresh.logits())
    if not flags:
        ours.assert_answers_as(new)
    ours.weights.load_checkpoint(find_checkpoint(str(tmp_path / "old")))
    assert ours.logits().equal(before)
    with pytest.raises(CommandError, match=DOWN):  # rather than come back transposed
        ours.weights.pieces(DOWN)


def test_ranks_split_mxfp4_experts_between_groups_and_save_them_for_one_rank(tmp_path):
    model = random_gpt_oss()  # three groups of columns
    checkpoint = find_checkpoint(str(save_in_mxfp4(model, tmp_path / "model")))
    all_ranks = [loaded_weights(checkpoint.folder, Shard(rank, 2)) for rank in range(2)]
    assert assembled(all_ranks, f"{DOWN}.weight").equal(model.get_parameter(DOWN).mT)
    for rank, weights in enumerate(all_ranks):
        save_sharded(weights, checkpoint, Shard(rank, 2), str(tmp_path / "saved"), "digest")
    restored = LoadedEngine(tmp_path / "saved")
    restored.assert_answers_as(model)
    assert restored.weights.schemes[f"{DOWN}.weight"] == MXFP4


def test_experts_in_another_format_are_refused_by_name(tmp_path):
    model = random_gpt_oss()
    codes, scales = model.get_parameter(DOWN).detach().to(FP8), torch.ones(6, 1, 1)
    change_tensors(save(model, tmp_path), {DOWN: codes, f"{DOWN}_scale_inv": scales})
    change_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(CheckpointError, match=DOWN):
        loaded_weights(tmp_path, None)


def test_random_weights_are_quantized_where_published_ones_are(tmp_path):
    save_in_mxfp4(random_gpt_oss(), tmp_path)
    assert loaded_weights(tmp_path, None, load_format="dummy").schemes == loaded_weights(tmp_path, None).schemes


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_20b_has_its_published_size_and_whole_groups_on_every_rank(ranks):
    config = read_fields(SHAPES["gpt-oss-20b"])
    widths = [config.sharded(Shard(rank, ranks)).experts.width for rank in range(ranks)]
    assert (sum(widths), {width % 32 for width in widths}, round(config.parameters / 1e9, 1)) == (2880, {0}, 20.9)


@pytest.mark.gpu
@pytest.mark.parametrize("write", [save_in_mxfp4, save])
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(write, tmp_path):
    """By the median, as in either of them a near tie now and then gives a token another expert."""
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
    sizes |= {"head_dim": 64, "sliding_window": 128, "num_local_experts": 8, "num_experts_per_tok": 4}
    with torch.device("cuda"):
        model = random_gpt_oss(max_position_embeddings=131_072, initializer_range=0.02, **sizes)
    for parameter in model.parameters():  # the rotary frequencies stay in float32, as they do in a loaded model
        parameter.data = parameter.data.bfloat16()
    sequences, steps = steps_of_every_kind()
    ours = logits_by_step(write(model, tmp_path), "bfloat16", sequences, steps)
    theirs, exact = reference_logits(model, sequences, steps), reference_logits(model.float(), sequences, steps)
    our_error, their_error = errors(ours, exact).median(), errors(theirs, exact).median()
    print(f"median errors: ours {our_error:.4f}, transformers' {their_error:.4f}")
    assert our_error <= 1.25 * their_error
