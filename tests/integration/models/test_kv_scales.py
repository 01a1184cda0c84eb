"""The scales of an FP8 KV cache: derived from the weights, or read from a checkpoint."""

from unittest.mock import patch

import pytest
import torch
from safetensors import safe_open

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.weights.kv_scales import scale_for
from kvrelay.engine.weights.loaded import TensorOffloader, WeightBackup
from kvrelay.engine.weights.save_sharded import save_sharded
from kvrelay.node.control.lora import LoraLoader
from kvrelay.protocol.commands import CheckAdapter
from kvrelay.protocol.desired_state import DesiredState, WeightsVersion
from kvrelay.protocol.errors import CheckpointError, OperatorError
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.settings import NodeSettings
from tests.support.adapters import random_adapter
from tests.support.engine import errors, load_rank, logits_by_step, reference_logits
from tests.support.fake_cuda import as_on_a_gpu, exact_fp8_casts
from tests.support.families import BAMBA, DEEPSEEK_V3, GEMMA_FAMILIES, random_gemma, random_hybrid
from tests.support.fp8 import (
    FP8,
    FP8_SEQUENCES,
    FP8_STEPS,
    assert_rounds_like,
    rescaled,
    unscaled,
    with_rounded_kv,
)
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, random_model, save
from tests.support.quantized import FORMATS, WIDE, change_tensors, quantized_pair
from tests.support.weight_pairs import PROMPT, LoadedEngine, loaded_weights

FP8_KV = {"kv_dtype": "fp8", "device": "cpu"}
BLOCK = "model.layers.0.self_attn"
FAMILIES = {
    "llama": random_model,
    "qwen3": lambda: random_model("qwen3", head_dim=32),
    "gemma2": lambda: random_gemma(**GEMMA_FAMILIES["gemma2"]),
    "gemma3": lambda: random_gemma(**GEMMA_FAMILIES["gemma3"]),
    "deepseek": lambda: random_model(**DEEPSEEK_V3, attention_bias=True),
    "bamba": lambda: random_hybrid(**BAMBA),
}


def fp8_logits(folder, dtype="float32", **flags):
    return logits_by_step(folder, dtype, FP8_SEQUENCES, FP8_STEPS, **FP8_KV | flags)


def scales_of(folder, shard=None, **flags):
    return set(loaded_weights(folder, shard, **FP8_KV | flags).kv_scale_entries())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_of_keys_and_values_does_not_change_the_error(family, device, tmp_path):
    """On a GPU these steps replay CUDA graphs."""
    model = FAMILIES[family]()
    exact = reference_logits(model, FP8_SEQUENCES, FP8_STEPS)
    usual = errors(fp8_logits(save(model, tmp_path), device=device), exact).median()
    for keys, values in ((4096, 1 / 4096), (1 / 4096, 4096)):
        folder = save(rescaled(model, keys, values), tmp_path / str(keys))
        assert errors(fp8_logits(folder, device=device), exact).median() < 1.5 * usual


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_the_input_that_gives_the_largest_value_fits_with_headroom_and_little_more(family, tmp_path):
    model = rescaled(FAMILIES[family](), values=1000)
    layer = model.model.layers[0]
    rows = layer.self_attn.v_proj.weight * (layer.input_layernorm.weight + (family == "gemma2"))
    model.model.embed_tokens.weight[PROMPT[0]] = rows[rows.norm(dim=1).argmax()]
    engine = LoadedEngine(save(model, tmp_path), **FP8_KV)
    engine.logits()
    assert 112 <= max(store.pages.view(FP8).float().max() for store in engine.memory.stores) <= 224


def test_a_scale_is_1_where_that_is_safe_and_else_a_power_of_two():
    bounds = torch.tensor([0, 0.1, 1.75, 1.9, 2, 224, 225, 448, 449], dtype=torch.float64)
    assert scale_for(bounds).tolist() == [1, 2**-11, 2**-7, 2**-6, 1, 1, 2, 2, 4]


@pytest.mark.parametrize(
    ("keys", "values", "shape"),
    [
        ("k_scale", "v_scale", (1,)),  # llm-compressor
        ("k_scale", "v_scale", (2, 1, 1)),  # llm-compressor, for each head
        ("k_proj.k_scale", "v_proj.v_scale", ()),  # ModelOpt
        ("kv_scale", "kv_scale", ()),  # AutoFP8
        ("attn.k_scale", "attn.v_scale", ()),
        ("k_proj.output_scale", "v_proj.output_scale", ()),  # Quark
    ],
)
def test_saved_scales_round_as_in_transformers(keys, values, shape, tmp_path):
    model = rescaled(random_model(), keys=300, values=300)
    saved = {f"model.layers.{n}.self_attn.{name}": 5 + torch.rand(shape) for n in range(2) for name in (keys, values)}
    change_tensors(save(model, tmp_path), saved)
    exact = reference_logits(model, FP8_SEQUENCES, FP8_STEPS)
    with_rounded_kv(model, lambda n: [saved[f"model.layers.{n}.self_attn.{name}"] for name in (keys, values)])
    assert_rounds_like(fp8_logits(tmp_path), reference_logits(model, FP8_SEQUENCES, FP8_STEPS), exact)


def test_a_saved_scale_is_doubled_unless_it_is_1(tmp_path):
    saved = {f"{BLOCK}.k_scale": torch.tensor(1.0), f"{BLOCK}.v_scale": torch.tensor([0.375, 3.0])}
    change_tensors(save(random_model(), tmp_path), saved)
    assert scales_of(tmp_path) == {(f"{BLOCK}.value_cache_scale", 0, 0.75), (f"{BLOCK}.value_cache_scale", 1, 6.0)}


@pytest.mark.parametrize("scale", [[0.0], [-1.0], [torch.nan], [torch.inf], [1.0] * 3])
def test_a_bad_saved_scale_is_refused_by_name_at_start_and_in_an_update(scale, tmp_path):
    running = loaded_weights(save(random_model(), tmp_path), None, **FP8_KV)
    change_tensors(tmp_path, {f"{BLOCK}.v_scale": torch.tensor(scale)})
    with pytest.raises(CheckpointError, match=rf"{BLOCK}\.v_scale"):
        scales_of(tmp_path)
    with pytest.raises(CheckpointError, match=rf"{BLOCK}\.v_scale"):
        running.check_checkpoint(find_checkpoint(str(tmp_path)))
    assert not scales_of(tmp_path, kv_dtype="auto")


@pytest.fixture
def mixed(tmp_path):
    """A model with one saved scale for each head. Its other scales are derived, and differ between heads."""
    model = rescaled(random_model(), keys=100, values=1000)
    model.model.layers[1].self_attn.v_proj.weight.data[:16] *= 8
    change_tensors(folder := save(model, tmp_path / "mixed"), {f"{BLOCK}.k_scale": torch.tensor([2.5, 3.5])})
    return folder


@pytest.mark.parametrize("quantization", ["auto", "fp8"])
def test_scales_are_the_same_at_every_tensor_parallel_size(mixed, quantization):
    whole = scales_of(mixed, quantization=quantization)
    assert len(whole) == 8
    for size in (2, 4):
        ranks = [scales_of(mixed, Shard(rank, size), quantization=quantization) for rank in range(size)]
        assert set().union(*ranks) == whole


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_has_the_scales_of_its_dequantized_twin(name, tmp_path):
    model = random_model(**WIDE)
    model.model.layers[1].input_layernorm.weight.data[::7] *= 500
    quantized, twin = quantized_pair(save(model, tmp_path / "plain"), tmp_path, name)
    assert scales_of(quantized, Shard(0, 2)) | scales_of(quantized, Shard(1, 2)) == scales_of(twin) != set()


@pytest.mark.parametrize("kv_dtype", ["fp8", "auto"])
def test_a_sharded_save_keeps_the_scales_and_each_rank_finds_them_in_its_own_files(kv_dtype, mixed, tmp_path):
    for shard in (Shard(0, 2), Shard(1, 2)):
        weights = loaded_weights(mixed, shard, device="cpu", kv_dtype=kv_dtype)
        save_sharded(weights, find_checkpoint(str(mixed)), shard, str(tmp_path / "save"), "digest")
    assert scales_of(tmp_path / "save") == scales_of(mixed)
    assert fp8_logits(tmp_path / "save", kv_dtype="auto").equal(fp8_logits(mixed, kv_dtype="auto"))
    with patch("kvrelay.engine.weights.sources.safe_open", wraps=safe_open) as opened:
        of_one_rank = scales_of(tmp_path / "save", Shard(1, 2))
    assert of_one_rank == scales_of(mixed, Shard(1, 2))
    assert {call.args[0].name for call in opened.call_args_list} == {"model-rank-1-part-0.safetensors"}


def test_a_16_bit_cache_keeps_saved_scales_only_as_long_as_their_weights(mixed, tmp_path):
    weights, name = loaded_weights(save(random_model(), tmp_path / "plain"), None), f"{BLOCK}.k_proj.weight"
    weights.load_checkpoint(find_checkpoint(str(mixed)))
    backup = WeightBackup(weights)
    backup.add(name)
    weights.write(name, torch.ones(weights.shapes[name]))
    assert not weights.unused_kv_scales
    backup.restore()
    assert {key: each.tolist() for key, each in weights.unused_kv_scales.items()} == {f"{BLOCK}.k_scale": [2.5, 3.5]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_after_an_update_from_disk_a_model_computes_as_if_it_had_started_there(mixed, device, tmp_path):
    plain, flags = save(random_model(), tmp_path / "plain"), FP8_KV | {"device": device}
    engine = LoadedEngine(plain, load_format="dummy", **flags)
    for folder in (mixed, plain):
        engine.weights.load_checkpoint(find_checkpoint(str(folder)))
        assert engine.logits().equal(LoadedEngine(folder, **flags).logits())


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="the test above does it on the GPU")
@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek"])
def test_captured_cuda_graphs_see_updated_scales(family, tmp_path):
    model = FAMILIES[family]()
    old, new = save(rescaled(model, 100, 0.001), tmp_path / "old"), save(rescaled(model, 0.001, 100), tmp_path / "new")
    expected = [LoadedEngine(folder, **FP8_KV).logits() for folder in (old, new)]
    with as_on_a_gpu(), exact_fp8_casts():
        engine = LoadedEngine(old, **FP8_KV)
        assert errors(engine.logits(), expected[0]).max() < 1e-3
        engine.weights.load_checkpoint(find_checkpoint(str(new)))
        assert errors(engine.logits(), expected[1]).max() < 1e-3


def test_a_draft_model_has_scales_of_its_own(mixed, tmp_path):
    models, _ = load_rank(save(random_model(), tmp_path / "target"), draft=mixed, kv_tokens=256, **FP8_KV)
    assert set(models.weights.kv_scale_entries()) == {(f"draft.{name}", *rest) for name, *rest in scales_of(mixed)}


@pytest.mark.parametrize(("values", "cached_tokens"), [(1, 48), (1000, 0)])
def test_pages_stored_without_scales_hit_only_if_all_scales_are_1(values, cached_tokens, tmp_path):
    folder, prompt = save(rescaled(random_model(), values=values), tmp_path / "model"), fresh_prompt(50)
    flags = FP8_KV | {"disk_cache": str(tmp_path / "pages")}

    def cached_after_a_start():
        return InProcessNodes(folder, **flags).generate([prompt], 2, handed_off=False)[0].cached_tokens

    with unscaled():
        assert cached_after_a_start() == 0
    assert [cached_after_a_start(), cached_after_a_start()] == [cached_tokens, 48]


def test_a_prefill_node_with_other_scales_declines_the_hand_off(mixed):
    nodes, prompt = InProcessNodes(mixed, **FP8_KV), fresh_prompt(40)
    nodes.generate([fresh_prompt(40)], 2)
    assert (sent := nodes.prefill.counters.kv_bytes_sent)
    nodes.prefill.rank.reconciler.kv_scales = ""
    nodes.submit(prompt, SamplingParams(2))
    nodes.run()
    assert nodes.prefill.counters.kv_bytes_sent == sent


def test_an_adapter_that_could_be_clipped_is_refused(tmp_path):
    model = rescaled(random_model(), values=1000)
    models, _ = load_rank(save(model, tmp_path), max_loras=1, kv_tokens=256, **FP8_KV)
    loader = LoraLoader(NodeSettings(max_loras=1), models.model, models.weights)

    def check(growth):
        adapted = random_adapter(model, tmp_path / "adapter", target_modules=["v_proj"], layers_to_transform=[1])
        layer = adapted.base_model.model.model.layers[1].self_attn.v_proj
        ratio = layer.get_delta_weight("default").norm(dim=1).max() / layer.weight.norm(dim=1).max()
        layer.lora_B["default"].weight.data *= growth / ratio
        adapted.save_pretrained(tmp_path / "adapter")
        return loader.execute(CheckAdapter(str(tmp_path / "adapter"), is_local=True))

    assert check(0.7)
    with pytest.raises(OperatorError, match=r"layers\.1\.self_attn\.v_proj, and --kv-dtype fp8 would clip"):
        check(4)
    with patch.object(TensorOffloader, "is_offloaded", True):  # as on a GPU whose memory is released
        assert check(4)


def test_an_adapter_that_new_weights_leave_no_room_for_is_unloaded(tmp_path):
    model = random_model()
    random_adapter(model, tmp_path / "values", target_modules=["v_proj"])
    random_adapter(model, tmp_path / "queries", target_modules=["q_proj"])
    flags = [f"{name}={tmp_path / name}" for name in ("values", "queries")]
    nodes = InProcessNodes(save(model, tmp_path / "old"), lora=flags, **FP8_KV)
    new = save(rescaled(model, values=1e-4), tmp_path / "new")
    version = WeightsVersion(name="new", digest=find_checkpoint(str(new)).digest(), path=str(new))
    node, reconciler = nodes.decode, nodes.decode.rank.reconciler
    node.inbox.append(DesiredState(1, weights=version, model=node.record.fingerprint.model))
    while reconciler.weights != version or len(reconciler.lora.report.named | reconciler.lora.report.failed) < 2:
        node.turn()
    assert list(reconciler.lora.report.named) == ["queries"]
    assert "--kv-dtype fp8 would clip" in reconciler.lora.report.failed["values"]
