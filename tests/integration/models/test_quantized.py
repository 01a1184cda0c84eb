"""Quantized checkpoints against their exactly dequantized twins: answers, ranks, saves, updates and refusals."""

import json
import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.quantization import NVFP4
from kvrelay.checkpoint.quantization import ROW_FP8 as ROW_SCHEME
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.layers.ops import TORCH_OPS
from kvrelay.engine.quantization import tensors_of
from kvrelay.engine.sizing import choose_precision
from kvrelay.engine.weights.loaded import CODES_SUFFIX, WeightBackup
from kvrelay.engine.weights.quantized_slice import QuantizedSlice, whole_slices
from kvrelay.engine.weights.save_sharded import save_sharded
from kvrelay.protocol.errors import CheckpointError, CommandError, StartupError
from kvrelay.settings import NodeSettings
from tests.support.adapters import digests, random_adapter, submit
from tests.support.deepseek_v4 import random_deepseek_v4
from tests.support.engine import errors
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import (
    BAMBA,
    DEEPSEEK_V3,
    GRANITE_HYBRID,
    MOE_FAMILIES,
    NEMOTRON_3,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    QWEN4,
    random_hybrid,
)
from tests.support.in_process_nodes import InProcessNodes
from tests.support.media_models import vision_model
from tests.support.models import change_config, fresh_prompt, greedy, random_model, save
from tests.support.quantized import (
    FORMATS,
    INT4,
    ROW_FP8,
    WIDE,
    change_tensors,
    compressed,
    fp8,
    pack_quantized,
    quantized_pair,
)
from tests.support.weight_pairs import LoadedEngine, assembled, loaded_weights

DOWN = "model.layers.1.mlp.down_proj"
MAIN = "block-fp8", "awq", "w8a8", "nvfp4", "mxfp4"  # one for each way in which a rank holds weights
MODELS = {
    "llama": lambda: random_model(**WIDE, attention_bias=True),
    "qwen3-moe": lambda: random_model(**MOE_FAMILIES["qwen3"] | WIDE | {"num_experts": 4, "moe_intermediate_size": 64}),
    "deepseek": lambda: random_model(
        **DEEPSEEK_V3 | WIDE | {"q_lora_rank": 64, "moe_intermediate_size": 64, "n_shared_experts": 3}
    ),
    "qwen3.5-moe": lambda: random_hybrid(**QWEN3_5_MOE | WIDE | {"moe_intermediate_size": 64}),
    "qwen3-next": lambda: random_hybrid(**QWEN3_NEXT | WIDE | {"moe_intermediate_size": 64}),
    "deepseek-v4": lambda: random_deepseek_v4(**WIDE),
    "qwen4": lambda: random_hybrid(**QWEN4 | WIDE),
    "nemotron-3": lambda: random_hybrid(**NEMOTRON_3 | WIDE | {"moe_intermediate_size": 64, "moe_latent_size": 64}),
    "granite": lambda: random_hybrid(
        **GRANITE_HYBRID | WIDE | {"num_local_experts": 4, "shared_intermediate_size": 256}
    ),
}


def cases(every, default):
    """All of `every`, of which only those in `default` run without `-m long`."""
    return [pytest.param(each, marks=[] if each in default else pytest.mark.long, id=str(each)) for each in every]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    made = {}

    def folder(family="llama"):
        if family not in made:
            made[family] = save(MODELS[family](), tmp_path_factory.mktemp(family))
        return made[family]

    return folder


def assert_same_answers(ours, theirs):
    torch.testing.assert_close(ours.logits(), theirs.logits(), atol=1e-5, rtol=0)


def assert_weights_equal(all_ranks, twin):
    for name, tensor in load_file(twin / "model.safetensors").items():
        assert assembled(all_ranks, name).equal(tensor), name


def ranks_of(folder, count, **flags):
    return [loaded_weights(folder, Shard(rank, count), **flags) for rank in range(count)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_answers_as_transformers_does_for_its_twin(name, plain, tmp_path):
    quantized, twin = quantized_pair(plain(), tmp_path, name)
    ours = LoadedEngine(quantized, device="cpu")
    ours.assert_answers_as(AutoModelForCausalLM.from_pretrained(twin))
    assert len(set(ours.weights.schemes.values()) - {None}) == 1
    assert_weights_equal(ranks_of(quantized, 2, device="cpu"), twin)


@pytest.mark.parametrize(
    "case",
    cases(
        [(family, name) for family in MODELS if family != "llama" for name in FORMATS],
        [("qwen3-moe", "awq"), ("deepseek", "block-fp8"), ("granite", "mxfp4-blocks")],
    ),
)
def test_experts_latents_and_mamba_layers_answer_as_their_twin(case, plain, tmp_path):
    family, name = case
    quantized, twin = quantized_pair(plain(family), tmp_path, name)
    ours = LoadedEngine(quantized, device="cpu")
    assert None not in ours.weights.schemes.values()
    assert_same_answers(ours, LoadedEngine(twin, device="cpu"))
    assert_weights_equal(ranks_of(quantized, 2, device="cpu"), twin)


@pytest.mark.parametrize("name", ["gptq", "gptq-8-by-row", "awq", "w4a16-asymmetric"])
def test_the_last_word_of_zero_points_may_be_partly_filled(name, tmp_path):
    """Mamba's input projection has a row for each head."""
    model = random_hybrid(**BAMBA | WIDE | {"mamba_n_heads": 2, "num_hidden_layers": 2})
    quantized, twin = quantized_pair(save(model, tmp_path / "plain"), tmp_path, name)
    assert_weights_equal(ranks_of(quantized, 1, device="cpu"), twin)


def test_the_text_model_of_a_multimodal_checkpoint_may_be_quantized(tmp_path):
    (tmp_path / "plain").mkdir()
    quantized, twin = quantized_pair(vision_model(tmp_path / "plain").folder, tmp_path, "gptq")
    ours, theirs = LoadedEngine(quantized, device="cpu"), LoadedEngine(twin, device="cpu")
    assert None not in ours.weights.schemes.values()
    torch.testing.assert_close(ours.outputs(), theirs.outputs(), atol=1e-5, rtol=0)


def test_layers_that_are_left_alone_stay_so_and_each_has_its_own_format(plain, tmp_path, caplog):
    config = compressed(INT4, INT4 | {"num_bits": 8}), pack_quantized
    left = {"shared_experts": None, "0.mlp.down_proj": None, "kv_a_proj": None}
    quantized, twin = quantized_pair(
        plain("deepseek"), tmp_path, config, o_proj=partial(pack_quantized, bits=8), **left
    )
    ours = LoadedEngine(quantized, device="cpu")
    assert_same_answers(ours, LoadedEngine(twin, device="cpu"))
    expected = {
        "1.mlp.experts.7.down_proj": "int4-g64-float32",
        "1.mlp.shared_experts.up_proj": "None",
        "0.mlp.up_proj": "int4-g64-float32",
        "0.mlp.down_proj": "None",
        "0.self_attn.o_proj": "int8-g64-float32",
        "0.self_attn.q_a_proj": "None",  # it is fused with kv_a_proj_with_mqa
    }
    assert {name: str(ours.weights.schemes[f"model.layers.{name}.weight"]) for name in expected} == expected
    assert "q_a_proj.weight is in int4-g64-float32" in caplog.text
    all_ranks = ranks_of(quantized, 2, device="cpu")
    assert_weights_equal(all_ranks, twin)
    assert {each.precision_name() for each in all_ranks} == {ours.weights.precision_name()}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees that the padding holds anything
def test_mixed_layers_are_updated_and_saved_in_the_layout_of_a_gpu(plain, tmp_path):
    left = {"shared_experts": None, "0.mlp.down_proj": None}
    (old, old_twin), (new, twin) = (quantized_pair(plain("deepseek"), tmp_path / x, "w4a16", **left) for x in "ab")
    with as_on_a_gpu():
        ours, all_ranks = LoadedEngine(old), ranks_of(old, 2)
        ours.weights.load_checkpoint(find_checkpoint(str(new)))
        logits = ours.logits()
    torch.testing.assert_close(logits, LoadedEngine(twin, device="cpu").logits(), atol=1e-3, rtol=0)
    for rank, weights in enumerate(all_ranks):
        save_sharded(weights, find_checkpoint(str(old)), Shard(rank, 2), str(tmp_path / "save"), "abc")
    assert_weights_equal(ranks_of(tmp_path / "save", 1, device="cpu"), old_twin)


def test_modelopt_is_found_by_its_own_file(plain, tmp_path):
    quantized, _ = quantized_pair(plain(), tmp_path, ({"quant_method": "fp8"}, fp8))
    declared = LoadedEngine(quantized, device="cpu").logits()
    change_config(quantized, quantization_config=None)
    for algorithm, scheme in (("FP8", ROW_SCHEME), (None, None)):
        fields = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
        (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))
        ours = LoadedEngine(quantized, device="cpu")
        assert set(ours.weights.schemes.values()) == {scheme}
        assert ours.logits().equal(declared) == bool(algorithm)


@pytest.mark.parametrize("method", ["modelopt", "modelopt_mixed"])
def test_modelopt_may_give_each_layer_its_own_algorithm(method, plain, tmp_path):
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}, "c": {"quant_algo": "NVFP4"}}
    config = {"quant_method": method, "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    quantized, twin = quantized_pair(plain(), tmp_path, (config, FORMATS["nvfp4-modelopt"][1]), self_attn=fp8)
    ours = loaded_weights(quantized, Shard(), device="cpu")
    assert set(ours.schemes.values()) == {ROW_SCHEME, NVFP4}
    assert ours.precision_name().startswith("float32 with fp4-g16-e4m3 weights, and other formats in some layers")
    save_sharded(ours, find_checkpoint(str(quantized)), Shard(), str(tmp_path / "save"), "abc")
    assert_weights_equal(ranks_of(tmp_path / "save", 2, device="cpu"), twin)


def test_only_checkpoints_whose_arithmetic_has_changed_have_another_fingerprint(plain, tmp_path):
    """The first two names are those of release 71d03c9, which also gave the second to the last three checkpoints."""

    def name_of(folder, **flags):
        return loaded_weights(folder, Shard(), device="cpu", **flags).precision_name()

    by_row = {"quant_method": "fp8"}, fp8
    rows, _ = quantized_pair(plain(), tmp_path / "rows", by_row)
    blocks, _ = quantized_pair(plain(), tmp_path / "blocks", "block-fp8")
    partly, _ = quantized_pair(plain(), tmp_path / "partly", by_row, down_proj=None)
    assert {name_of(plain()), name_of(blocks, quantization="none"), name_of(plain(), draft=blocks)} == {"float32"}
    same = name_of(rows), name_of(plain(), quantization="fp8"), name_of(rows, draft=plain()), name_of(rows, draft=rows)
    assert set(same) == {"float32 with fp8 weights"}
    assert name_of(blocks) == name_of(blocks, quantization="fp8") == "float32 with fp8-g128-float32 weights"
    assert name_of(blocks, load_format="dummy") == name_of(blocks)
    assert len({name_of(partly), name_of(rows, draft=blocks), *same}) == 3


def test_a_layer_in_16_bits_between_layers_in_fp8_is_not_given_rounded_inputs(plain, tmp_path):
    left = dict.fromkeys(("layers.1.mlp.down_proj", "layers.1.self_attn"))
    quantized, _ = quantized_pair(plain(), tmp_path, ({"quant_method": "fp8"}, fp8), **left)
    layers = LoadedEngine(quantized, device="cpu").models.model.layers
    assert not any(layer.mixer_norm.fp8_output for layer in layers)
    layers = LoadedEngine(plain(), device="cpu", quantization="fp8").models.model.layers
    assert all(layer.mixer_norm.fp8_output for layer in layers)
    gated = Mock(wraps=TORCH_OPS.gated_linear)
    with patch("kvrelay.engine.model_runner._ops", lambda _: replace(TORCH_OPS, gated_linear=gated)):
        loaded_weights(quantized, Shard(), device="cpu")
    assert [call.args[0].fp8_output for call in gated.call_args_list] == [True, False]


@pytest.mark.parametrize("name", cases(FORMATS, MAIN))
def test_weights_take_their_size_on_disk_and_at_most_5_percent_more(name, tmp_path):
    wide = random_model(hidden_size=512, intermediate_size=512, num_hidden_layers=1)
    quantized, _ = quantized_pair(save(wide, tmp_path / "plain"), tmp_path, name)
    weights, config = loaded_weights(quantized, Shard(), device="cpu"), find_checkpoint(str(quantized)).config
    on_disk = sum(x.nbytes for key, x in load_file(quantized / "model.safetensors").items() if "_proj" in key)
    held = sum(x.nbytes for key in weights.schemes for piece in weights.copy_out(key) for x in tensors_of(piece))
    assert held <= 1.05 * on_disk
    precision = choose_precision(NodeSettings(), config, torch.device("cpu"))
    assert precision.projection_bytes(torch.device("cuda")) * config.layer_parameters == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize(
    "case",
    cases(
        [(family, name) for family in ("llama", "granite") for name in FORMATS],
        [("llama", "awq"), ("llama", "block-fp8"), ("llama", "nvfp4")],
    ),
)
def test_a_sharded_save_keeps_every_bit_for_any_number_of_ranks(case, plain, tmp_path):
    family, name = case
    quantized, twin = quantized_pair(plain(family), tmp_path, name)
    before, to = ranks_of(quantized, 2, device="cpu"), tmp_path / "save"
    for rank, weights in enumerate(before):
        save_sharded(weights, find_checkpoint(str(quantized)), Shard(rank, 2), str(to), "abc", max_size=6000)
    assert max(file.stat().st_size for file in to.glob("*/*.safetensors")) <= 6000
    for count in (1, 2):
        after = ranks_of(to, count, device="cpu")
        assert_weights_equal(after, twin)
        assert (after[0].schemes, after[0].precision_name()) == (before[0].schemes, before[0].precision_name())
    with pytest.raises(CommandError, match="a save of other weights"):
        widened = loaded_weights(quantized, Shard(), quantization="none")
        save_sharded(widened, find_checkpoint(str(quantized)), Shard(), str(to), "abc")


@pytest.mark.parametrize("name", cases(FORMATS, MAIN))
def test_an_update_from_disk_or_from_a_node_is_exact_and_can_be_rolled_back(name, plain, tmp_path):
    (old, old_twin), (new, twin) = (quantized_pair(plain(), tmp_path / each, name) for each in ("old", "new"))
    sender, receivers = loaded_weights(old, Shard(), device="cpu"), ranks_of(old, 2, device="cpu")
    sender.check_checkpoint_values(find_checkpoint(str(new)))
    sender.load_checkpoint(find_checkpoint(str(new)))
    backups = [WeightBackup(each) for each in receivers]
    for key in sender.schemes:
        [whole] = sender.quantized_pieces(key)
        for receiver, backup in zip(receivers, backups, strict=True):
            backup.add(key)
            assert receiver.write(key + CODES_SUFFIX, whole.to_bytes()) == [key]
    assert_weights_equal(receivers, twin)
    for backup in backups:
        backup.restore()
    assert_weights_equal(receivers, old_twin)
    with pytest.raises(CheckpointError, match="bytes, for a weight in"):
        sender.write(key + CODES_SUFFIX, whole.to_bytes()[1:])


_ROUNDING = {"block-fp8": 0.03, "awq": 0.1, "gptq": 0.12, "w8a8": 0.008, "nvfp4": 0.11, "mxfp4": 0.13}


@pytest.mark.parametrize("name", _ROUNDING)
def test_an_update_in_16_bits_is_rounded_alike_on_any_number_of_ranks(name, plain, tmp_path):
    quantized, _ = quantized_pair(plain(), tmp_path, name)
    one, two, new = ranks_of(quantized, 1, device="cpu"), ranks_of(quantized, 2, device="cpu"), torch.randn(128, 192)
    new[0] = 0
    for weights in one + two:
        weights.write(f"{DOWN}.weight", new)
    rounded = assembled(one, f"{DOWN}.weight")
    assert rounded.equal(assembled(two, f"{DOWN}.weight"))
    assert rounded[0].abs().max() < 1e-30
    assert _ROUNDING[name] / 2 < errors(rounded[1:], new[1:]).mean() < _ROUNDING[name]


def test_an_update_that_would_be_quantized_twice_or_is_not_finite_is_refused(plain, tmp_path):
    (awq, twin), (other, _) = (quantized_pair(plain(), tmp_path / each, each) for each in ("awq", "block-fp8"))
    ours = loaded_weights(awq, Shard(), device="cpu")
    for weights in (ours, loaded_weights(plain(), Shard(), device="cpu", quantization="fp8")):
        with pytest.raises(CheckpointError, match="is in fp8-g128-float32, but this node holds it in"):
            weights.load_checkpoint(find_checkpoint(str(other)))
    assert_weights_equal([ours], twin)
    change_tensors(awq, {f"{DOWN}.scales": torch.full((3, 128), torch.inf, dtype=torch.float16)})
    with pytest.raises(CheckpointError, match=f"{DOWN}.weight has a value that is not finite"):
        ours.check_checkpoint_values(find_checkpoint(str(awq)))


@pytest.mark.parametrize("case", [("llama", "awq"), ("granite", "block-fp8")], ids=str)
def test_an_update_dequantizes_only_some_rows_at_a_time(case, plain, tmp_path):
    """A GPU does that beside its KV pool."""
    (family, name), limit = case, 5000
    (old, _), (new, twin) = (quantized_pair(plain(family), tmp_path / each, name) for each in ("old", "new"))
    ours, widened = (loaded_weights(old, Shard(), device="cpu", quantization=each) for each in ("auto", "none"))
    key = next(iter(ours.schemes))
    with (
        patch("kvrelay.engine.weights.quantized_slice.CONVERTED_AT_ONCE", limit),
        patch.object(QuantizedSlice, "dequantize", autospec=True, side_effect=QuantizedSlice.dequantize) as dequantize,
    ):
        ours.check_checkpoint_values(find_checkpoint(str(new)))
        scheme, slices = ours.schemes[key], whole_slices(ours.shapes[key])
        zeros = torch.zeros_like(QuantizedSlice.empty(scheme, slices).to_bytes())
        ours.check_values([(key + CODES_SUFFIX, zeros)])
        widened.load_checkpoint(find_checkpoint(str(new)))
    assert limit / 2 < max(call.args[0].codes.numel() for call in dequantize.call_args_list) <= limit
    assert_weights_equal([widened], twin)


@pytest.mark.parametrize(
    ("name", "part", "scale"),
    [("gptq", "scales", 128), ("block-fp8", "weight_scale_inv", 256), ("mxfp4", "weight_scale", 143)],
)
def test_a_scale_that_would_overflow_in_float16_is_refused(name, part, scale, plain, tmp_path):
    quantized, _ = quantized_pair(plain(), tmp_path, name)
    running, complaint = loaded_weights(quantized, Shard(), dtype="float16"), f"{DOWN}.weight has a scale above"
    scales = load_file(quantized / "model.safetensors")[f"{DOWN}.{part}"].clone()
    scales[-1, -1] = scale
    change_tensors(quantized, {f"{DOWN}.{part}": scales})
    with pytest.raises(CheckpointError, match=complaint):
        loaded_weights(quantized, Shard(), dtype="float16")
    with pytest.raises(CheckpointError, match=complaint):
        running.check_checkpoint_values(find_checkpoint(str(quantized)))
    if name == "gptq":
        with pytest.raises(CheckpointError, match=complaint):
            running.write(f"{DOWN}.weight", torch.full((128, 192), 900.0))


def test_the_same_files_in_the_other_layout_of_gptq_are_other_weights(plain, tmp_path):
    quantized, _ = quantized_pair(plain(), tmp_path, "gptq-v2")
    digest = find_checkpoint(str(quantized)).digest()
    change_config(quantized, quantization_config=FORMATS["gptq-v2"][0] | {"checkpoint_format": "gptq"})
    assert find_checkpoint(str(quantized)).digest() != digest


def test_a_node_in_blocks_takes_fp8_by_row_exactly(plain, tmp_path):
    """Release 71d03c9 saved a checkpoint in blocks by row."""
    blocks, _ = quantized_pair(plain(), tmp_path, "block-fp8")
    by_row = ranks_of(plain(), 2, device="cpu", quantization="fp8")
    for rank, weights in enumerate(by_row):
        save_sharded(weights, find_checkpoint(str(blocks)), Shard(rank, 2), str(tmp_path / "save"), "abc")
    assert loaded_weights(tmp_path / "save", Shard(), device="cpu").precision_name() == "float32 with fp8 weights"
    ours = ranks_of(blocks, 2, device="cpu")
    for weights in ours:
        weights.load_checkpoint(find_checkpoint(str(tmp_path / "save")))
    assert all(assembled(ours, name).equal(assembled(by_row, name)) for name in ours[0].shapes)


def test_an_adapter_and_the_hand_off_work_over_4_bits(plain, tmp_path):
    quantized, twin = quantized_pair(plain(), tmp_path, "gptq")
    model = AutoModelForCausalLM.from_pretrained(twin)
    adapted, prompt = random_adapter(model, tmp_path / "adapter"), fresh_prompt(50)
    harness = InProcessNodes(quantized, lora=[f"it={tmp_path / 'adapter'}"], device="cpu")
    answers = [submit(harness, prompt, digest, 6) for digest in digests(harness).values()]
    harness.run()
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 6), greedy(adapted, prompt, 6)]


_GPTQ, _AWQ = FORMATS["gptq"][0], FORMATS["awq"][0]


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "`quant_method` must be one of .*, not 'bitsandbytes'"),
        (_GPTQ | {"bits": 3}, "`bits` must be 4 or 8, not 3"),
        (_GPTQ | {"dynamic": {"+:.*down.*": {"bits": 2}}}, "`bits` must be 4 or 8, not 2"),
        (_GPTQ | {"desc_act": True}, "`desc_act`"),
        (_GPTQ | {"checkpoint_format": "marlin"}, "`checkpoint_format`"),
        (_GPTQ | {"group_size": "big"}, "group_size"),
        (_AWQ | {"version": "gemv"}, "`version`"),
        (compressed(INT4 | {"actorder": "group"}), "`actorder`"),
        (compressed(INT4 | {"num_bits": 6}), "`num_bits`"),
        (compressed(INT4, transform_config={"config_groups": {"u": {}}}), "`transform_config`"),
        (compressed(ROW_FP8, sparsity_config={"format": "sparse-24-bitmask"}), "`sparsity_config.format`"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "`quant_algo`"),
        ({"quant_method": "modelopt_fp8"}, "`quant_algo` is missing"),
    ],
)
def test_other_configs_are_refused_by_name(config, complaint, plain, tmp_path):
    shutil.copy(plain() / "config.json", tmp_path)
    change_config(tmp_path, quantization_config=config)
    with pytest.raises(CheckpointError, match=f"in `quantization_config`, .*{complaint}"):
        find_checkpoint(str(tmp_path), weights=False)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "complaint"),
    [
        ("gptq", "g_idx", torch.arange(192).int() % 3, "g_idx has groups of columns that are not adjacent"),
        ("gptq", "qzeros", torch.zeros(3, 16).int(), "qzeros is not symmetric"),
        ("gptq", "qweight", torch.zeros(48, 128).int(), "fits no integers that `quantization_config` declares"),
        ("awq", "qweight", torch.zeros(24, 128).int(), r"qweight has shape \(24, 128\)"),
        ("awq", "qzeros", None, f"lack {DOWN}.qzeros"),
        ("awq", "scales", torch.ones(6, 128).half(), "fits neither rows nor the config's groups"),
        ("w4a16-asymmetric", "weight_zero_point", None, f"lack {DOWN}.weight_zero_point"),
        ("nvfp4", "weight_global_scale", None, "NVFP4's global scale"),
        ("nvfp4-modelopt", "pre_quant_scale", torch.ones(192), "`pre_quant_scale`"),
        ("nvfp4-modelopt", "weight_scale_2", None, "in no format|has shape"),
    ],
)
def test_tensors_that_could_be_misread_are_refused_by_name(name, part, tensor, complaint, plain, tmp_path):
    quantized, _ = quantized_pair(plain(), tmp_path, name)
    change_tensors(quantized, {f"{DOWN}.{part}": tensor})
    with pytest.raises(CheckpointError, match=complaint):
        loaded_weights(quantized, Shard(), device="cpu")


def test_flags_that_cannot_work_are_refused_and_none_dequantizes(plain, tmp_path):
    quantized, twin = quantized_pair(plain(), tmp_path, "awq")
    with pytest.raises(StartupError, match="--quantization fp8 would quantize int4-g64-float16-zp weights again"):
        loaded_weights(quantized, Shard(), quantization="fp8")
    with pytest.raises(StartupError, match=r"multiple of 32 columns on each rank, and .*down_proj.weight has 48"):
        loaded_weights(quantized, Shard(0, 4), device="cpu")
    assert_weights_equal(ranks_of(quantized, 4, quantization="none"), twin)
    change_config(quantized, quantization_config=None)
    with pytest.raises(CheckpointError, match="qweight is in no format that `quantization_config` declares"):
        loaded_weights(quantized, Shard())
