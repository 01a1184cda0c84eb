"""Draft heads give their papers' logits, wherever the KV has come from, and change no answer.

A random head is right only by the noise that it shares with the target, so these tests sample at a high temperature.
"""

from itertools import pairwise
from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import modeling_layers

from kvrelay.bench.shapes import write_shape
from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_and_validate
from kvrelay.engine import model_runner
from kvrelay.engine.layers.fused_weight import Projection
from kvrelay.engine.quantization import quantize
from kvrelay.engine.sizing import Precision, choose_sizes
from kvrelay.protocol import commands
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Abort, Sibling
from kvrelay.protocol.sampling_params import (
    Grammar,
    LogitsProcessorParams,
    OutputOptions,
    SamplingParams,
    SequenceOptions,
)
from kvrelay.settings import NodeSettings
from tests.support.deepseek_relatives import random_relative
from tests.support.draft_heads import BLOCK, HIDDEN, MTP, DFlash, Eagle3, record_drafts
from tests.support.engine import errors, load_rank
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import DEEPSEEK_V3, QWEN3_5, QWEN3_5_MOE, random_deepseek, random_hybrid
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import VOCAB, change_config, fresh_prompt, random_model, save
from tests.support.quantized import change_tensors, quantized_pair
from tests.support.staged_nodes import with_stages

HOT = 4.0
ONE_LAYER = {"num_hidden_layers": 1, "seed": 3}


def external(kind, layout, make_target=lambda: random_model(num_hidden_layers=3), **options):
    def make(folder):
        head = kind(target := make_target(), **options)
        return target, head, head.save(save(target, folder) / "head", head.config(layout))

    return make


def mtp(make_model, **donor):
    def make(folder):
        head = MTP(target := make_model(), make_model(**ONE_LAYER | donor))
        return target, head, head.add_to(save(target, folder))

    return make


def sliding():
    return random_model("mistral", sliding_window=12, num_hidden_layers=3)


HEADS = {
    "eagle3": external(Eagle3, "authors", draft_vocab=500),
    "dspark": external(DFlash, "speculators", draft_vocab=500, markov_rank=16, window=20),
    "mtp-qwen3.5": mtp(lambda **more: random_hybrid(**QWEN3_5 | more), layer_types=["full_attention"]),
    "dflash": external(DFlash, "authors", sliding),
    "dflash-hybrid": external(DFlash, "speculators", lambda: random_hybrid(**QWEN3_5), window=9, non_causal=True),
    "dspark-authors": external(DFlash, "authors", markov_rank=16),
    "eagle3-qwen3": external(Eagle3, "speculators", sliding, family="qwen3", norm_before_residual=True, fc_norm=True),
    "eagle3-deepspec": external(Eagle3, "deepspec", family="qwen3", has_embedding=True),
    "eagle3.1": external(Eagle3, "speculators", has_embedding=True, window=9, norm_before_fc=True, norm_output=True),
    "mtp-qwen3.5-moe": mtp(lambda **more: random_hybrid(**QWEN3_5_MOE | more), layer_types=["full_attention"]),
    "mtp-deepseek": mtp(lambda **more: random_deepseek(**DEEPSEEK_V3 | more), first_k_dense_replace=0),
    "mtp-deepseek-v3.2": mtp(lambda **more: random_relative("deepseek_v32", **more), first_k_dense_replace=0),
    "mtp-glm": mtp(lambda **more: random_relative("glm4_moe", **more), first_k_dense_replace=0),
}


def heads(*names, quick=0):
    """The first `quick` run by default."""
    return [pytest.param(name, marks=[pytest.mark.long] * (n >= quick)) for n, name in enumerate(names or HEADS)]


@pytest.mark.parametrize("name", heads(quick=3))
def test_draft_logits_after_a_hand_off_a_cache_hit_and_a_move(name, tmp_path):
    _, head, flags = HEADS[name](tmp_path)
    harness = InProcessNodes(tmp_path, draft_tokens=3, draft_fixed=True, **flags)
    steps, prompt, sampling = record_drafts(harness.decode), fresh_prompt(50), SamplingParams(18, HOT, seed=1)
    accepted = set()
    for handed_off, cached in ((True, 0), (False, 64), (True, 80)):  # as after a move, each goes on from the last
        steps.clear()
        answer = harness.submit(prompt, sampling, handed_off)
        harness.run()
        prompt = prompt + answer.tokens
        assert answer.cached_tokens <= cached and (answer.cached_tokens > 0) == (cached > 0)
        whole = [step for step in steps if step[0] + BLOCK < len(prompt)]  # the last blocks are cut short
        for position, logits, drafts in whole:
            with torch.inference_mode():
                torch.testing.assert_close(logits, head.draft_logits(prompt[: position + 1], drafts), atol=2e-3, rtol=0)
        accepted |= {later[0] - step[0] - 1 for step, later in pairwise(whole)}
    assert len(accepted) > 1


@pytest.mark.parametrize("name", heads("mtp-deepseek", "mtp-qwen3.5", "eagle3", "dflash"))
def test_a_head_on_the_last_pipeline_stage_drafts_as_on_a_whole_node(name, tmp_path):
    flags = HEADS[name](tmp_path)[2] | {"draft_tokens": 3, "draft_fixed": True}
    prompt, sampling = fresh_prompt(50), SamplingParams(18, HOT, seed=1)

    def drafted():
        harness = InProcessNodes(tmp_path, **flags)
        steps, answer = record_drafts(harness.decode), harness.submit(prompt, sampling)
        harness.run()
        return answer.tokens, {position: logits for position, logits, _ in steps if position + BLOCK < 50 + 18}

    tokens, logits = drafted()
    with with_stages(prefill=2, decode=2):
        staged_tokens, staged_logits = drafted()
    assert staged_tokens == tokens and staged_logits
    torch.testing.assert_close(staged_logits, logits, atol=2e-3, rtol=0)


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpModel"), reason="this transformers has no MTP")
@pytest.mark.parametrize("name", heads("mtp-deepseek", "mtp-glm"))
def test_transformers_drafts_the_same_from_the_same_mtp_tensors(name, tmp_path):
    target, _, flags = HEADS[name](tmp_path)
    harness = InProcessNodes(tmp_path, draft_tokens=3, draft_fixed=True, **flags)
    steps, prompt = record_drafts(harness.decode), fresh_prompt(30)
    [answer] = harness.generate([prompt], 12)
    position, logits, drafts = steps[0]
    target = type(target).from_pretrained(tmp_path)
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{len(target.model.layers)}\."]  # its MTP layer
    reference = modeling_layers.MtpModel.from_pretrained(target)
    tokens = torch.tensor([(prompt + answer.tokens)[: position + 1] + drafts])
    with torch.inference_mode():
        states = target.model(tokens[:, :position]).last_hidden_state
        for end in range(position, position + len(drafts)):
            output = reference.forward_layer(0, states, torch.arange(end)[None], None, input_ids=tokens[:, 1 : end + 1])
            states = torch.cat([states, output[:, -1:]], dim=1)
        torch.testing.assert_close(logits, target.lm_head(states[0, position:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", heads("dspark", "mtp-qwen3.5", "eagle3-qwen3", "dflash", "mtp-deepseek", quick=1))
def test_no_answer_changes_in_a_full_pool(name, tmp_path):
    _, _, flags = HEADS[name](tmp_path)
    kinds = [
        {},
        {"outputs": OutputOptions(logprobs=True, prompt_from=3)},
        {"logits_params": LogitsProcessorParams(repetition_penalty=1.3)},
    ]
    prompts, both = [fresh_prompt(10 + 9 * n) for n in range(4)], []
    for drafting in ({}, flags):
        harness = InProcessNodes(tmp_path, kv_tokens=160, reserved_decode_tokens=0, **drafting)
        room, sibling = harness.room()
        answers = [sibling]
        for n, prompt in enumerate(prompts):
            fields = {
                "options": SequenceOptions(len(prompt), **kinds[n % 3]),
                "siblings": [Sibling(room, 9)] * (n == 0),
            }
            answers.append(harness.submit(prompt, SamplingParams(40, HOT * (n != 3), seed=n), **fields))
        harness.run()
        both.append([(each.tokens, len(each.aux_outputs.output), len(each.aux_outputs.prompt)) for each in answers])
    counters = harness.decode.counters
    assert both[0] == both[1]
    assert counters.retractions and 0 < counters.spec_stats.accepted < counters.spec_stats.made


@pytest.mark.parametrize("target_itl", [None, 5])
@pytest.mark.parametrize("name", heads("mtp-qwen3.5", "dflash", "eagle3-qwen3"))
def test_no_answer_changes_among_stops_aborts_follow_ups_and_the_context_limit(name, target_itl, tmp_path):
    flags, context = HEADS[name](tmp_path)[2] | {"draft_fixed": True, "target_itl": target_itl}, 70
    small = {"max_model_len": context, "page_size": 4, "kv_tokens": 160, "reserved_decode_tokens": 0}
    kinds = [
        {},
        {"outputs": OutputOptions(logprobs=True, top=2)},
        {"logits_params": LogitsProcessorParams(frequency_penalty=2.0, min_new_tokens=6)},
        {"grammar": Grammar("start: /[^e]{20,60}/", "regex")},
    ]

    def answers_of(harness):
        """Each wave's prompts go on from the answers before, and so read what those have cached."""
        rng, texts, outcomes = Random(0), [[]], []
        for _ in range(6):
            asked = []
            for seed in range(5):
                prompt = rng.choice(texts)[: rng.randrange(context - 5)] + rng.choices(range(9, 99), k=3)
                stops = frozenset(rng.sample(range(VOCAB), rng.choice([1, 40])))
                sampling = SamplingParams(context - len(prompt), 2 * HOT, seed=seed, stop_ids=stops)
                options, (room, sibling) = SequenceOptions(len(prompt), **rng.choice(kinds)), harness.room()
                siblings = [Sibling(room, 9)] * (seed == 1)
                answer = harness.submit(prompt, sampling, rng.random() < 0.5, options=options, siblings=siblings)
                asked += [(prompt, each) for each in [answer, *[sibling] * len(siblings)]]
            while len(answer.tokens) < 5 and not (answer.finish or answer.refusal):
                if min(node.turn() for node in harness.nodes):
                    harness.woken.wait(0.002)
                    harness.woken.clear()
            harness.decode.inbox.append(Received("router", Abort(room + 1)))
            harness.run()
            texts += [prompt + each.tokens for prompt, each in asked[:-1]]
            outcomes += [(each.tokens, each.finish, len(each.aux_outputs.output)) for _, each in asked[:-1]]
        return outcomes

    drafting = InProcessNodes(tmp_path, host_cache_ratio=4, **small | flags)
    expected = answers_of(InProcessNodes(tmp_path, **small))
    assert answers_of(drafting) == expected and {finish for _, finish, _ in expected} == {"stop", "length"}
    counters = drafting.decode.counters
    assert counters.retractions and counters.cache_hit_tokens and counters.spec_stats.accept_length > 1.5


@pytest.mark.parametrize("name", heads("eagle3", "dspark", "mtp-glm"))
def test_answers_equal_transformers(name, tmp_path):
    target, _, flags = HEADS[name](tmp_path)
    assert assert_equals_transformers(target, tmp_path, **flags).decode.counters.spec_stats.made


@pytest.mark.parametrize("name", heads("eagle3", "dspark", "mtp-deepseek"))
def test_a_head_works_in_fp8(name, tmp_path):
    """At this temperature the noise alone decides, so a draft token is right unless the head's logits are broken."""
    _, _, flags = HEADS[name](tmp_path)
    harness = InProcessNodes(tmp_path, quantization="fp8", kv_dtype="fp8", **flags)
    answer = harness.submit(fresh_prompt(30), SamplingParams(40, 1e4))
    harness.run()
    assert answer.spec_stats.accept_length > 2


@pytest.mark.parametrize("name", heads("dflash", "eagle3", "mtp-qwen3.5-moe", "mtp-deepseek", quick=1))
def test_a_head_alone_in_fp8_drafts_nearly_the_same_and_changes_no_answer(name, tmp_path):
    flags, prompt = HEADS[name](tmp_path)[2] | {"draft_tokens": 1, "draft_fixed": True}, fresh_prompt(30)

    def run(draft_quantization):
        harness = InProcessNodes(tmp_path, draft_quantization=draft_quantization, **flags)
        steps, [answer] = record_drafts(harness.decode), harness.generate([prompt], 8)
        return harness.decode.record, answer.tokens, steps[0][1].nan_to_num(neginf=0)

    (record, tokens, logits), (plain_record, expected, exact) = run("fp8"), run("none")
    assert tokens == expected and record.fingerprint == plain_record.fingerprint
    assert 0.01 < errors(logits, exact).max() < 0.3


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("shard", [Shard(), Shard(1, 2)], ids=["whole", "tp"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fp8_copy_of_an_lm_head_follows_an_update_and_its_rollback(is_tied, shard, device, tmp_path):
    folder = save(model := random_model(tie_word_embeddings=is_tied), tmp_path)
    load_model, copies = model_runner.load_model, []

    def load_and_copy(*arguments):
        """A head makes its copy during loading too, before the tensors to offload are listed."""
        target = load_model(*arguments)
        copies.append(target.copy_head_in_fp8())
        return target

    with patch.object(model_runner, "load_model", load_and_copy):
        models, sizes = load_rank(folder, shard, device=device)
    [copy], weights, old = copies, models.weights, model.lm_head.weight.detach()
    models.model.ops.linear(Projection(copy))  # which may pack it
    name, new = "model.embed_tokens.weight" if is_tied else "lm_head.weight", torch.randn_like(old)

    def assert_holds(whole):
        expected = quantize(whole[shard.part(VOCAB)].to(sizes.device, sizes.precision.dtype))
        torch.testing.assert_close(copy.slots[0].get().dequantize(), expected.dequantize())

    assert_holds(old)
    backup = weights.copy_out(name)
    weights.write(name, new)
    assert_holds(new)
    weights.offload()
    if device == "cuda":
        assert not copy.matrix.values.untyped_storage().nbytes()
    weights.restore()
    weights.copy_in(name, backup)
    assert_holds(old)


def assert_cuda_graphs_draft_as_a_cpu_does(name, folder, new_tokens):
    _, _, flags = HEADS[name](folder)
    flags |= {"max_sequences": 2, "step_tokens": 8, "kv_tokens": 192, "page_size": 4, "draft_tokens": 2}
    prompts = [list(range(9)), [1, 2, 3]]

    def run(**more):
        harness = InProcessNodes(folder, draft_fixed=True, **flags | more)
        answers = [harness.submit(each, SamplingParams(new_tokens, HOT, seed=n)) for n, each in enumerate(prompts)]
        harness.run()
        return [answer.tokens for answer in answers], harness.decode.counters.spec_stats

    expected, on_a_cpu = run(device="cpu")
    with as_on_a_gpu():
        tokens, spec_stats = run()
    # Which steps have room for draft tokens depends on when the hand-offs end.
    assert (tokens, spec_stats.accepted) == (expected, pytest.approx(on_a_cpu.accepted, abs=1, rel=0.1))
    assert 0 < spec_stats.accepted < spec_stats.made


@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
@pytest.mark.parametrize("name", heads("eagle3", "dspark", "mtp-deepseek", "mtp-qwen3.5"))
def test_a_head_drafts_in_recorded_graphs(name, tmp_path):
    assert_cuda_graphs_draft_as_a_cpu_does(name, tmp_path, new_tokens=7)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["eagle3", "dspark", "mtp-deepseek", "mtp-qwen3.5"])
def test_a_head_drafts_on_a_gpu_as_on_a_cpu(name, tmp_path):
    assert_cuda_graphs_draft_as_a_cpu_does(name, tmp_path, new_tokens=60)


@pytest.mark.gpu
@pytest.mark.parametrize("draft_quantization", ["none", "fp8"])
@pytest.mark.parametrize("name", ["dspark", "mtp-qwen3.5"])
def test_a_head_drafts_on_a_gpu_in_bfloat16(name, draft_quantization, tmp_path):
    """Rounding may change any one token, so the noise alone decides here."""
    target, _, flags = HEADS[name](tmp_path)
    small = {"max_sequences": 2, "step_tokens": 32, "draft_tokens": 3, "draft_fixed": True}
    flags |= {"draft_quantization": draft_quantization}
    harness, prompt = InProcessNodes(tmp_path, device="cuda", dtype="bfloat16", **small | flags), fresh_prompt(70)
    answers = [harness.submit(prompt[:length], SamplingParams(60, 1e4, seed=length)) for length in (70, 9)]
    [first] = harness.generate([prompt], 1)
    with torch.inference_mode():
        assert first.tokens[0] in target(torch.tensor([prompt])).logits[0, -1].topk(3).indices.tolist()
    assert all(len(answer.tokens) == 60 and answer.spec_stats.accept_length > 2 for answer in answers)


def test_an_imposed_acceptance_gives_its_tokens_a_step_and_keeps_the_dummy_weights(tmp_path):
    _, _, flags = HEADS["dspark"](tmp_path)
    flags |= {"draft_tokens": 5, "draft_acceptance": 3.7, "draft_fixed": True, "step_tokens": 64}
    harness = InProcessNodes(tmp_path, load_format="dummy", **flags)
    harness.generate([fresh_prompt(5) for _ in range(8)], 150)
    assert harness.decode.counters.spec_stats.accept_length == pytest.approx(3.7, abs=0.3)
    assert all("dummy weights" in done.error for done in harness.command(commands.ReadWeight("model.norm.weight", 1)))
    with pytest.raises(StartupError, match="only with --load-format dummy"):
        InProcessNodes(tmp_path, **flags)


@pytest.mark.parametrize(
    ("changes", "settings", "complaint"),
    [
        ({"hidden_size": 128}, {}, "`hidden_size` is 128"),
        ({"target_layer_ids": [0, 2]}, {}, "inputs of the layers"),
        ({"layer_types": ["full_attention"] * 3}, {}, "3 of 2 layers"),
        ({"markov_head_type": "rnn"}, {}, "markov_head_type"),
        ({"mask_token_id": None}, {}, "mask_token_id"),
        ({"architectures": ["DFlash2DraftModel"]}, {}, "not DFlash2DraftModel"),
        ({}, {"draft_tokens": 6}, "lower --draft-tokens"),
        ({}, {"draft_mtp": "on"}, "not both"),
        ({}, {"draft_mtp": "on", "draft_model": None}, "not llama"),
    ],
)
def test_a_head_that_cannot_work_is_refused(changes, settings, complaint, tmp_path):
    _, _, flags = HEADS["dspark-authors"](tmp_path)
    change_config(tmp_path / "head", **changes)
    with pytest.raises((StartupError, CheckpointError), match=complaint):
        InProcessNodes(tmp_path, **flags | settings)


@pytest.fixture(scope="module")
def shape_8b(tmp_path_factory):
    write_shape("llama-8b", folder := tmp_path_factory.mktemp("llama-8b"))
    return folder


def sized_for_a_gpu(folder, head, capability=(9, 0), **flags):
    """The config of one of the benchmarks' heads, and the sizes of the 8B shape with it."""
    head = Path(__file__).parents[3] / "benchmarks/heads" / head
    settings = NodeSettings(model=str(folder), draft_model=str(head), load_format="dummy", **flags)
    target, draft = (each.config for each in find_and_validate(settings))
    card = {"get_device_capability": capability, "get_device_name": "card", "mem_get_info": (80 * 2**30,) * 2}
    with (
        patch.multiple(torch.cuda, **{name: lambda _, value=value: value for name, value in card.items()}),
        patch("kvrelay.engine.sizing.find_device", return_value=torch.device("cuda")),
    ):
        return draft, choose_sizes(settings, target, ParallelConfig(), draft)


@pytest.mark.parametrize(
    ("name", "layers", "costs"), [("dflash-8b", (2, 9, 16, 23, 30), (0.12, 0)), ("eagle3-8b", (2, 16, 29), (0, 0.03))]
)
def test_the_benchmarks_heads_fit_the_8b_shape(name, layers, costs, shape_8b):
    draft, sizes = sized_for_a_gpu(shape_8b, name)
    assert draft.target_layers == layers
    assert sizes.spec_config.costs[:2] == pytest.approx(costs, abs=0.01)


def test_a_large_head_is_in_fp8_by_default_on_hopper(shape_8b):
    def is_in_fp8(**flags):
        draft, sizes = sized_for_a_gpu(shape_8b, "dflash-8b", **flags)
        return sizes.for_draft(draft).precision.scheme is not None

    assert is_in_fp8() and is_in_fp8(capability=(8, 9), draft_quantization="fp8")
    for flags in ({"capability": (8, 0)}, {"dtype": "float32"}, {"quantization": "none"}):
        assert not is_in_fp8(**flags)
    assert not is_in_fp8(quantization="fp8", draft_quantization="none")
    with pytest.raises(StartupError, match="has no FP8; use --draft-quantization none"):
        is_in_fp8(capability=(8, 0), draft_quantization="fp8")


@pytest.mark.parametrize(("name", "lm_head_rows"), [("dflash-8b", -128_256), ("eagle3-8b", 32_000)])
def test_the_pool_gets_the_memory_that_fp8_saves_less_that_of_a_copied_lm_head(name, lm_head_rows, shape_8b):
    (draft, in_fp8), (_, plain) = (sized_for_a_gpu(shape_8b, name, draft_quantization=x) for x in ("fp8", "none"))
    page_bytes = in_fp8.page_size * (32 + draft.num_hidden_layers) * 2 * 8 * 128 * 2
    saved = draft.layer_parameters + lm_head_rows * draft.hidden_size
    assert in_fp8.pages - plain.pages == pytest.approx(saved / page_bytes, abs=1)


def test_mtp_is_on_by_default_only_where_it_can_pay(tmp_path):
    def has_mtp(name, device="cuda", **flags):
        return find_and_validate(NodeSettings(model=str(tmp_path / name), device=device, **flags))[1] is not None

    for name in ("mtp-qwen3.5", "mtp-deepseek"):
        HEADS[name](tmp_path / name)
    save(random_hybrid(**QWEN3_5), tmp_path / "without")
    assert has_mtp("mtp-qwen3.5") and has_mtp("mtp-deepseek", draft_mtp="on")
    assert not has_mtp("without") and not has_mtp("mtp-deepseek")
    for flags in ({"device": "cpu"}, {"draft_mtp": "none"}, {"draft_lookup": True}, {"load_format": "dummy"}):
        assert not has_mtp("mtp-qwen3.5", **flags)


def test_a_node_that_starts_from_newer_weights_pairs_with_those_that_were_updated_to_them(tmp_path):
    """The MTP layer shares its files with the target's weights, which are no part of a fingerprint."""
    flags = HEADS["mtp-glm"](tmp_path)[2]
    before = InProcessNodes(tmp_path, **flags).decode.record
    change_tensors(tmp_path, {"model.norm.weight": torch.ones(HIDDEN)})
    change_config(tmp_path, max_position_embeddings=999)
    assert before.incompatibility(InProcessNodes(tmp_path, **flags).prefill.record) is None


def test_an_mtp_layer_that_a_quantized_checkpoint_leaves_as_it_is_counts_with_its_own_size(tmp_path):
    target, _, flags = HEADS["mtp-glm"](tmp_path / "plain")
    prefix = f"model.layers.{len(target.model.layers)}."
    folder, twin = quantized_pair(tmp_path / "plain", tmp_path, "nvfp4", **{prefix: None})
    stored = sum(each.nbytes for name, each in load_file(folder / "model.safetensors").items() if prefix in name)
    _, draft = find_and_validate(NodeSettings(model=str(folder), **flags))
    precision = Precision(torch.float32, torch.float32, draft.config.quantization)
    assert precision.weight_bytes(draft.config, torch.device("cuda")) == pytest.approx(stored, rel=0.01)
    prompt = fresh_prompt(20)
    [answer], [expected] = (InProcessNodes(each, **flags).generate([prompt], 8) for each in (folder, twin))
    assert (answer.tokens, answer.spec_stats.made > 0) == (expected.tokens, True)


def test_an_ordinary_layer_beyond_the_config_is_no_mtp_layer(tmp_path):
    save(model := random_relative("glm4_moe"), tmp_path)
    change_config(tmp_path, num_hidden_layers=len(model.model.layers) - 1)
    assert find_and_validate(NodeSettings(model=str(tmp_path), device="cuda"))[1] is None


def test_a_start_that_fails_on_the_mtp_layer_says_how_to_do_without(tmp_path):
    flags = HEADS["mtp-qwen3.5"](tmp_path)[2]
    with pytest.raises(StartupError, match=r"too little memory.*--draft-mtp none"):
        InProcessNodes(tmp_path, memory=1e-6, **flags)
    change_tensors(tmp_path, {"mtp.norm.weight": None})
    with pytest.raises(CheckpointError, match=r"--draft-mtp none.*mtp\.norm\.weight"):
        InProcessNodes(tmp_path, **flags)


def test_mtp_needs_its_weights(tmp_path):
    with pytest.raises(StartupError, match="no weights named mtp"):
        InProcessNodes(save(random_hybrid(**QWEN3_5), tmp_path), draft_mtp="on")
