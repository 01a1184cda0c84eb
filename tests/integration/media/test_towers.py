"""The families whose towers take whole images, beside `transformers` in float32."""

import json
import re
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvrelay.checkpoint.families import read_config
from kvrelay.protocol.errors import OperatorError
from kvrelay.protocol.sampling_params import OutputOptions, SamplingParams
from kvrelay.router.media.grids import feature_grid
from kvrelay.router.media.jobs import read_processor_config
from tests.integration.media.harness import NEW_TOKENS, MediaHarness, body_of, refusal, router_for
from tests.support.draft_heads import DFlash, Eagle3
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.image_models import FAMILIES, image_model
from tests.support.in_process_nodes import InProcessNodes
from tests.support.media_files import fresh_image, npy, to_base64
from tests.support.staged_nodes import with_stages


def families(*quick, among=FAMILIES):
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.long) for name in among]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Gives a family's reference and its router, which are made once."""
    made = {}
    with ExitStack() as stack:

        def serve(name):
            if name not in made:
                reference = image_model(tmp_path_factory.mktemp(name), name)
                made[name] = reference, stack.enter_context(router_for(reference.folder))
            return made[name]

        yield serve


@pytest.fixture
def reference(served, name):
    return served(name)[0]


@pytest.fixture
def router(served, name):
    return served(name)[1]


def harness_for(reference, router, **settings):
    """A step is too short for a whole image, unless the family needs that."""
    step_tokens = 75 if read_config(reference.folder).image_encoder.bidirectional else 20
    return MediaHarness(reference, router, **{"step_tokens": step_tokens} | settings)


def two_images(reference):
    """A prompt and its images: a wide one that is scaled down, and a tall one."""
    text = f"what is in {reference.tag} and in the other one, which is this: {reference.tag} tell me"
    return text, [fresh_image(150, 70), fresh_image(21, 45)]


def body_with(text, images):
    return body_of(text, image_data=[*map(to_base64, images)])


@families("qwen3_vl", "gemma3")
def test_images_equal_transformers_across_a_hand_off_chunked_and_cached(reference, router):
    harness, (text, images) = harness_for(reference, router), two_images(reference)
    inputs = reference.inputs(text, images=images)
    [submit] = harness.submits(body_with(text, images))
    assert submit.prompt == inputs["input_ids"][0].tolist()
    first = harness.start(submit)
    harness.nodes.run()
    expected = reference.greedy(inputs, NEW_TOKENS)
    assert first.tokens == expected
    assert harness.encoded == {"prefill": 2, "decode": 0}

    # As after a migration
    sampling = replace(submit.sampling, max_new_tokens=NEW_TOKENS - 4)
    moved = harness.start(replace(submit, prompt=submit.prompt + expected[:4], sampling=sampling))
    harness.nodes.run()
    assert moved.tokens == expected[4:] and moved.cached_tokens > len(submit.prompt) - 32

    images[1] = fresh_image(21, 45)
    assert harness.tokens(text, image_data=[*map(to_base64, images)]) == harness.expected(text, images=images)
    assert harness.encoded == {"prefill": 3, "decode": 0}


@families(among=["qwen3_vl", "gemma3"])
def test_images_equal_transformers_on_pipeline_stages(reference, router):
    text, images = two_images(reference)
    with with_stages(prefill=2, decode=2):
        harness = harness_for(reference, router)
        assert harness.tokens(text, image_data=[*map(to_base64, images)]) == harness.expected(text, images=images)


@families(among=["qwen3_vl"])
@pytest.mark.parametrize("kind", [Eagle3, DFlash])
def test_a_draft_head_changes_no_answer_about_images(reference, router, kind, tmp_path):
    head, (text, images) = kind(target=None), two_images(reference)
    harness = harness_for(reference, router, **head.save(tmp_path, head.config("speculators")))
    assert harness.tokens(text, image_data=[*map(to_base64, images)]) == harness.expected(text, images=images)
    assert harness.nodes.decode.counters.spec_stats.made


@families()
def test_every_prompt_logprob_equals_transformers(reference, router):
    harness, (text, images) = harness_for(reference, router), two_images(reference)
    [submit] = harness.submits(body_with(text, images))
    options = replace(submit.options, outputs=OutputOptions(prompt_from=1))
    answer = harness.start(replace(submit, options=options))
    harness.nodes.run()
    inputs = reference.inputs(text, images=images)
    steps = reference.model.generate(
        **inputs, max_new_tokens=1, logits_to_keep=0, output_hidden_states=True, return_dict_in_generate=True
    )
    logits = reference.model.lm_head(steps.hidden_states[0][-1][0, :-1]).detach()
    if reference.kind == "gemma4":
        logits = 5 * torch.tanh(logits / 5)
    theirs = logits.log_softmax(1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
    ours = np.frombuffer(answer.aux_outputs.prompt, options.outputs.prompt_row)["own"]
    np.testing.assert_allclose(ours, theirs, atol=3e-3)


@families("gemma3")
def test_a_prefix_hit_that_ends_within_an_image_changes_nothing(reference, router):
    harness, image = harness_for(reference, router), fresh_image(60, 60)
    text = f"a {reference.tag}"
    [submit] = harness.submits(body_with(text, [image]))
    [piece] = submit.options.media
    from_within = replace(submit.options, outputs=OutputOptions(states_from=piece.end - 2))  # this ends the hit
    harness.start(submit)
    harness.nodes.run()
    again = harness.start(replace(submit, options=from_within))
    harness.nodes.run()
    assert again.tokens == harness.expected(text, images=[image])
    assert piece.start < again.cached_tokens < piece.end - 1


@families()
def test_preempted_sequences_and_text_beside_them_equal_transformers(reference, router):
    roomy = {"tail_pages": 80} if reference.kind.startswith("gemma") else {}  # so that the main pool runs out first
    harness = harness_for(reference, router, **roomy, kv_tokens=320, reserved_decode_tokens=0)
    prompts = [(f"{'ab' * n} {reference.tag} c", [fresh_image(40, 24 + 8 * n)]) for n in range(4)]
    submits = [harness.submits(body_with(*each))[0] for each in prompts]
    answers = [harness.start(replace(each, sampling=SamplingParams(70))) for each in submits]
    plain = harness.nodes.submit([5, 6, 7], SamplingParams(70))
    harness.nodes.run()
    assert harness.nodes.decode.counters.retractions
    assert [each.tokens for each in answers] == [reference.greedy(reference.inputs(*each), 70) for each in prompts]
    assert plain.tokens == reference.greedy({"input_ids": torch.tensor([[5, 6, 7]])}, 70)


@families(among=["qwen3_vl", "qwen3_5"])
def test_draft_tokens_after_an_image_have_its_positions(reference, router):
    harness, (text, images) = harness_for(reference, router, draft_model=str(reference.folder)), two_images(reference)
    [answer] = harness.answers(body_with(text, images))
    assert answer.tokens == harness.expected(text, images=images) and answer.spec_stats.made


@families(among=["qwen3_vl", "gemma3", "gemma4"])
def test_the_triton_kernels_and_the_graphs_equal_transformers(reference, router):
    text, image = f"a b c d {reference.tag} e", fresh_image(30, 20)
    body = body_with(text, [image]) | {"sampling_params": {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}}
    with as_on_a_gpu():
        [answer] = harness_for(reference, router, max_sequences=1, kv_tokens=128).answers(body)
    assert answer.tokens == reference.greedy(reference.inputs(text, [image]), 3)


@families()
@pytest.mark.parametrize("settings", [{"load_format": "dummy"}, {"quantization": "fp8"}, {"dtype": "bfloat16"}])
def test_an_image_shapes_the_answer_with_other_weights(reference, router, settings):
    harness = harness_for(reference, router, **settings)
    submits = [harness.submits(body_with(reference.tag, [fresh_image()]))[0] for _ in range(2)]
    wanted = OutputOptions(states_from=submits[0].options.media[0].end - 1)
    answers = [harness.start(replace(each, options=replace(each.options, outputs=wanted))) for each in submits]
    harness.nodes.run()
    one, other = (np.frombuffer(answer.aux_outputs.states, np.float32)[:64] for answer in answers)
    assert np.isfinite([one, other]).all() and (one != other).any()


@families(among=["qwen3_vl"])
def test_low_detail_and_the_limit_of_features_scale_an_image_down(reference):
    config = replace(
        read_processor_config(reference.folder, read_config(reference.folder).media_encoder), max_pixels=2**24
    )
    assert [feature_grid(4000, 1000, config, is_low) for is_low in (False, True)] == [(128, 32), (32, 8)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_in_bfloat16_on_a_gpu_the_tokens_are_likely_ones_in_transformers(reference, router):
    harness, (text, images) = harness_for(reference, router, dtype="bfloat16", device="cuda"), two_images(reference)
    [answer] = harness.answers(body_with(text, images))
    ranks = []

    def follow(ids, scores):
        token = answer.tokens[len(ranks)]
        ranks.append(int((scores[0] > scores[0, token]).sum()))
        return torch.where(torch.arange(scores.shape[1]) == token, scores, -torch.inf)

    inputs = reference.inputs(text, images)
    reference.model.generate(**inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None, logits_processor=[follow])
    assert np.median(ranks) <= 1 and max(ranks) < 30, ranks


@families("gemma3")
def test_a_chat_and_each_form_of_a_prompt_give_the_ids_of_the_processor(reference, router):
    harness, image = harness_for(reference, router), fresh_image()
    ids = reference.inputs(f"user:{reference.tag}b;", [image])["input_ids"][0].tolist()
    content = [{"type": "image_url", "image_url": to_base64(image)}, {"type": "text", "text": "b"}]
    chat = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    assert harness.submits(chat, "/v1/chat/completions")[0].prompt == ids
    for expanded in (ids, reference.tokenizer.decode(ids)):
        assert harness.submits(body_with(expanded, [image]))[0].prompt == ids
    content[1]["text"] = reference.tag  # it stays text
    placeholder = reference.model.config.image_token_id
    assert harness.submits(chat, "/v1/chat/completions")[0].prompt.count(placeholder) == ids.count(placeholder)


@families("qwen3_vl", among=["qwen3_vl"])
def test_what_a_family_does_not_take_is_refused_by_name(reference, router):
    image = to_base64(fresh_image())
    for fields, words in [
        ({"video_data": image}, "`video_data` is not for this model, which takes only text and image"),
        ({"audio_data": image}, "`audio_data` is not for this model"),
        ({"image_data": {"feature": to_base64(npy(np.zeros((4, 64))))}}, "precomputed features"),
        ({"image_data": to_base64(fresh_image(900, 2))}, "too narrow"),
        ({"image_data": [image, image]}, "exactly 2 of <|image_pad|>"),
    ]:
        assert words in refusal(router, body_of(reference.tag, **fields))


@families("gemma3", among=["gemma3"])
def test_an_image_that_no_step_can_hold_is_refused_and_decodes_do_not_keep_one_out(reference, router):
    harness, image = harness_for(reference, router, step_tokens=36), fresh_image()
    [submit] = harness.submits(body_with(reference.tag, [image]))
    decoding = harness.nodes.submit([5, 6], SamplingParams(60), handed_off=False)
    answer = harness.start(submit, handed_off=False)
    while not answer.finish:
        harness.nodes.woken.clear()
        harness.nodes.woken.wait(min(0.01, harness.nodes.decode.turn()))
    assert answer.tokens == harness.expected(reference.tag, images=[image]) and not decoding.finish
    harness.nodes.run()
    refused = (nodes := InProcessNodes(reference.folder, step_tokens=35)).submit(
        submit.prompt, submit.sampling, options=submit.options
    )
    nodes.run()
    assert "36 tokens in one step, and --step-tokens is 35" in refused.refusal


@families()
def test_the_towers_matrices_are_counted(reference):
    theirs = [p for n, p in reference.model.named_parameters() if not re.search("language_model|lm_head", n)]
    assert read_config(reference.folder).media_encoder.parameters == sum(p.numel() for p in theirs if p.dim() > 1)


def edited_copy(reference, folder, edit):
    shutil.copytree(reference.folder, folder, dirs_exist_ok=True)
    save_file(edit(load_file(path := folder / "model.safetensors")), path)
    return reference._replace(folder=folder)


@families("gemma3", among=["gemma3"])
@pytest.mark.parametrize("by_flag", [False, True])
def test_without_its_tower_a_model_serves_text(reference, router, by_flag, tmp_path):
    text_only = edited_copy(reference, tmp_path, lambda saved: {n: saved[n] for n in saved if "language_model" in n})
    [submit] = harness_for(reference, router).submits(body_with(reference.tag, [fresh_image()]))
    nodes = InProcessNodes((reference if by_flag else text_only).folder, language_model_only=by_flag)
    refused = nodes.submit(submit.prompt, submit.sampling, options=submit.options)
    [answer] = nodes.generate([[5, 6, 7]], 4)
    assert answer.tokens == reference.greedy({"input_ids": torch.tensor([[5, 6, 7]])}, 4)
    assert "--language-model-only" in refused.refusal and nodes.decode.rank.models.media_encoder is None


@families(among=["gemma3", "qwen3_vl_moe"])
def test_the_published_names_and_layouts_load(reference, router, name, tmp_path):
    def as_published(_):
        own = reference.model.state_dict()
        if name == "gemma3":
            return {key.replace("model.vision_tower.", "vision_tower.vision_model."): own[key] for key in own}
        return {key: own[key].mT.contiguous() if ".experts." in key else own[key] for key in own}

    harness, (text, images) = harness_for(edited_copy(reference, tmp_path, as_published), router), two_images(reference)
    assert harness.tokens(text, image_data=[*map(to_base64, images)]) == harness.expected(text, images=images)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [("gemma3", {"do_pan_and_scan": True}, "`do_pan_and_scan`"), ("qwen3_vl", {"merge_size": 1}, "`merge_size`")],
)
def test_a_processor_that_would_be_misread_is_refused_by_name(reference, settings, words, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(OperatorError, match=words):
        read_processor_config(tmp_path, read_config(reference.folder).media_encoder)
