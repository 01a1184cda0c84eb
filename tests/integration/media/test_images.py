"""Images and video from a request's body to the tokens, against `transformers` with its own processor."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from transformers.models.smolvlm import processing_smolvlm

from kvrelay.protocol.messages import Sibling
from kvrelay.protocol.pages import hashes
from kvrelay.protocol.sampling_params import OutputOptions, SamplingParams, SequenceOptions
from kvrelay.router.routing.prefix_index import PromptHashes
from kvrelay.scheduler.sequence import Sequence
from tests.integration.media.harness import NEW_TOKENS, MediaHarness, body_of, router_for
from tests.support import media_models
from tests.support.media_files import chat_body, data_url, fresh_image, npy, part, saved, text, to_base64
from tests.support.models import VOCAB, fresh_prompt

CHAT = "/v1/chat/completions"
PROMPT = "look at <image> and say"
TILES = 7  # of a `fresh_image`


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_a_chat_with_images_equals_transformers_across_a_hand_off(family, router, tmp_path):
    harness, images = (
        MediaHarness(media_models.vision_model(tmp_path, family), router),
        [fresh_image(), fresh_image(20, 90)],
    )
    first, second = (part("image_url", data_url(image)) for image in images)
    body = chat_body(first, text("or"), second, text("which?"), max_tokens=NEW_TOKENS)
    prompt = harness.reference.chat({"type": "image"}, text("or"), {"type": "image"}, text("which?"))
    ids = harness.reference.inputs(prompt, images=images)["input_ids"][0].tolist()
    assert harness.submits(body, CHAT)[0].prompt == router.post("/tokenize", body)["tokens"] == ids
    assert harness.answers(body, CHAT)[0].tokens == harness.expected(prompt, images=images)
    assert harness.encoded == {"prefill": TILES + 4, "decode": 0}  # once each, though chunks of 40 cut tiles of 16 rows
    assert harness.nodes.decode.counters.prompt_tokens_computed == 0 < harness.nodes.decode.counters.kv_bytes_received

    [plain] = harness.answers(chat_body(text("no image"), max_tokens=NEW_TOKENS), CHAT)
    assert plain.tokens == harness.expected(harness.reference.chat(text("no image")))


def test_one_text_with_a_red_image_and_then_a_blue_one_gets_each_its_own_answer(harness):
    red, blue = (Image.new("RGB", (50, 30), colour) for colour in ("red", "blue"))
    expected = [harness.expected(PROMPT, images=[image]) for image in (red, blue)]
    answers = [harness.answers(body_of(PROMPT, image_data=to_base64(image)))[0] for image in (red, blue, red)]
    assert [answer.tokens for answer in answers] == [*expected, expected[0]] != [expected[0]] * 3
    assert [answer.cached_tokens for answer in answers] == [0, 0, 128]


def test_the_routers_index_names_pages_as_nodes_do_and_by_their_images(harness):
    submits = [
        harness.submits(body_of(f"{'a ' * 20}{PROMPT}", image_data=to_base64(fresh_image())))[0] for _ in range(2)
    ]
    one, other = (PromptHashes(each.prompt, each.options).hashed(16) for each in submits)
    sequence = Sequence(1, "", submits[0].prompt, SamplingParams(1), 0, options=submits[0].options)
    assert one == hashes(sequence.chain(16).keys(len(one))).tolist()
    assert submits[0].prompt == submits[1].prompt
    assert np.flatnonzero(np.equal(one, other)).tolist() == [*range(submits[0].options.media[0].start // 16)] != []


def test_what_is_cached_is_not_encoded_again(harness):
    image = fresh_image()

    def encoded(prompt, **fields):
        before = harness.encoded["prefill"]
        assert harness.tokens(prompt, image_data=to_base64(image), **fields) == harness.expected(prompt, images=[image])
        return harness.encoded["prefill"] - before

    assert [encoded(PROMPT), encoded(f"now {PROMPT}"), encoded(PROMPT, cache_salt="theirs")] == [TILES, 0, TILES]
    harness.nodes.prefill.scheduler.encoder_cache.flush()
    assert encoded(f"{PROMPT} {'b ' * 20}") == 1  # the last tile, which reaches into a page that was not whole
    harness.nodes.prefill.scheduler.encoder_cache.flush()
    assert encoded(f"{PROMPT} {'b ' * 21}") == 0
    harness.nodes.prefill.scheduler.flush()
    assert encoded(f"so {PROMPT}") == TILES


@pytest.mark.parametrize("step_tokens", [1, 512])
def test_a_batch_is_right_with_two_encoder_cache_entries_for_all_its_tiles(vlm, router, step_tokens, monkeypatch):
    monkeypatch.setattr("kvrelay.checkpoint.media_encoders._KEPT_ROWS", 1)
    monkeypatch.setattr("kvrelay.scheduler.encoder_cache._PIECE_TOKENS", 0)
    harness, (a, b) = MediaHarness(vlm, router, step_tokens=step_tokens), (fresh_image(90, 20), fresh_image(90, 20))
    prompts, images = ["<image> a", "none", "b <image><image>"], [[a], [], [b, a]]
    body = body_of("", text=prompts, image_data=[to_base64(a), None, [{"url": data_url(b)}, to_base64(a)]])
    expected = [harness.expected(prompt, images=each or None) for prompt, each in zip(prompts, images, strict=True)]
    assert [answer.tokens for answer in harness.answers(body)] == expected
    assert [answer.tokens for answer in harness.answers(body | {"cache_salt": "a"}, handed_off=False)] == expected


def test_a_prompt_may_be_ids_with_media_tags_or_with_all_placeholders(harness):
    image = fresh_image()
    ids = harness.reference.inputs(PROMPT, images=[image])["input_ids"][0].tolist()
    tokenizer = harness.reference.processor.tokenizer
    prompts = PROMPT, tokenizer.encode(PROMPT), ids, tokenizer.decode(ids)
    submits = [harness.submits(body_of(prompt, image_data=[[to_base64(image)]]))[0] for prompt in prompts]
    with router_for(harness.reference.folder, has_text=False) as router:
        router.post("/generate", body_of(ids, image_data=to_base64(image)))
    assert all((each.prompt, each.options) == (ids, submits[0].options) for each in [*submits, *router.node.submits])


def test_low_detail_is_one_tile(harness):
    image = fresh_image()
    expected = harness.expected(PROMPT, images=[image], do_image_splitting=False)
    assert (
        harness.tokens(PROMPT, image_data={"url": to_base64(image), "detail": "low"}),
        harness.encoded["prefill"],
    ) == (
        expected,
        1,
    )


def test_precomputed_features_give_the_same_answer_without_the_encoder(harness):
    image, model = fresh_image(), harness.reference.model.model
    inputs = harness.reference.inputs(PROMPT, images=[image])
    with torch.inference_mode():
        feature = to_base64(
            npy(model.connector(model.vision_model(inputs["pixel_values"][0]).last_hidden_state).numpy())
        )
    expected, item = harness.reference.greedy(inputs, NEW_TOKENS), {"feature": feature, "grid": [2, 3]}
    assert harness.tokens(PROMPT, image_data=item) == expected
    assert harness.tokens(inputs["input_ids"][0].tolist(), image_data={"feature": feature}, cache_salt="a") == expected
    body = chat_body({"type": "image_embeds", "image_embeds": item}, max_tokens=NEW_TOKENS)
    assert harness.answers(body, CHAT)[0].tokens == harness.expected(
        harness.reference.chat({"type": "image"}), images=[image]
    )
    assert harness.encoded["prefill"] == 0


def video_text(indices, fps, seconds, monkeypatch):
    monkeypatch.setattr(processing_smolvlm, "num2words", {3: "three"}.get)  # a package that nothing else needs
    names = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    processor = SimpleNamespace(image_seq_len=media_models.TILE_ROWS, global_image_token="<global-img>", **names)
    metadata = SimpleNamespace(fps=fps, duration=seconds, timestamps=[index / fps for index in indices])
    video = {"video_metadata": [metadata], "pixel_values": torch.empty(1, len(indices))}
    return processing_smolvlm.SmolVLMProcessor.replace_video_token(processor, video, 0)


def test_a_video_is_its_frames_in_smolvlms_words(harness, monkeypatch):
    frames, processor = [fresh_image() for _ in range(6)], harness.reference.processor

    def expected(prompt, indices, fps, seconds):
        inputs = processor.tokenizer(prompt.replace("<video>", video_text(indices, fps, seconds, monkeypatch)))
        options = {"do_resize": False, "do_image_splitting": False, "return_tensors": "pt"}
        pixels = processor.image_processor([frames[index] for index in indices], **options)["pixel_values"]
        return harness.reference.greedy(
            {"input_ids": torch.tensor([inputs.input_ids]), "pixel_values": pixels}, NEW_TOKENS
        )

    listed, prompt = [*map(to_base64, frames[:3])], "see <video> and say"
    for item in ([listed], f"data:video/jpeg;base64,{','.join(listed)}"):
        assert harness.tokens(prompt, video_data=item) == expected(prompt, [0, 1, 2], 1, 3)
    assert harness.tokens(prompt, video_data={"frames": listed, "fps": 0.01}) == expected(prompt, [0, 1, 2], 0.01, 300)
    animation = saved(frames[0], save_all=True, append_images=frames[1:], duration=500)
    [answer] = harness.answers(chat_body(part("video_url", data_url(animation)), max_tokens=NEW_TOKENS), CHAT)
    assert answer.tokens == expected(harness.reference.chat(text("<video>")), [0, 2, 5], 2, 3)


def test_images_and_videos_keep_their_order_in_a_prompt(harness):
    image, frame = to_base64(fresh_image()), to_base64(fresh_image())
    [mixed] = harness.submits(body_of("<video> <image> <video>", image_data=image, video_data=[[frame], [frame]]))
    [alone] = harness.submits(body_of("<image>", image_data=image))
    assert [piece.data for piece in mixed.options.media[1:-1]] == [piece.data for piece in alone.options.media]


def test_penalties_and_prompt_logprobs_see_the_placeholders_as_transformers_does(harness):
    image = fresh_image()
    inputs, body = harness.reference.inputs(PROMPT, images=[image]), body_of(PROMPT, image_data=to_base64(image))
    body["sampling_params"]["repetition_penalty"] = 0.3
    [submit] = harness.submits(body)
    wanted = OutputOptions(logprobs=True, prompt_from=1)
    answer = harness.start(replace(submit, options=replace(submit.options, outputs=wanted)))
    harness.nodes.run()
    with torch.inference_mode():
        logprobs = harness.reference.model(**inputs).logits[0, :-1].log_softmax(1).gather(1, inputs["input_ids"].T[1:])
    assert np.allclose(np.frombuffer(answer.aux_outputs.prompt, wanted.row)["own"], logprobs[:, 0], atol=2e-3)
    assert answer.tokens == harness.reference.greedy(inputs, NEW_TOKENS, repetition_penalty=0.3)


@pytest.mark.parametrize("spec_settings", [{}, {"draft_lookup": True}])
def test_choices_and_retracted_sequences_keep_their_images(vlm, router, spec_settings):
    harness = MediaHarness(vlm, router, kv_tokens=320, reserved_decode_tokens=0, **spec_settings)
    images, answers = [fresh_image(90, 20) for _ in range(3)], []
    for image in images:
        [submit] = harness.submits(body_of(PROMPT, image_data=to_base64(image)))
        room, sibling = harness.nodes.room()
        answers += harness.start(replace(submit, sampling=SamplingParams(60)), siblings=[Sibling(room, 0)]), sibling
    harness.nodes.run()
    expected = [vlm.greedy(vlm.inputs(PROMPT, images=[image]), 60) for image in images]
    assert [answer.tokens for answer in answers] == [each for each in expected for _ in range(2)]
    assert harness.nodes.decode.counters.retractions > 0


def test_embeddings_and_images_share_a_step(vlm, router):
    harness, image, prompt = MediaHarness(vlm, router, step_tokens=512), fresh_image(), fresh_prompt(9)
    rows = vlm.model.get_input_embeddings().weight[prompt].detach().numpy().tobytes()
    [submit] = harness.submits(body_of(PROMPT, image_data=to_base64(image)))
    embedded = harness.nodes.submit(
        [VOCAB + 1] * 9, SamplingParams(NEW_TOKENS), options=SequenceOptions(9, embeds=rows)
    )
    with_image = harness.start(submit)
    harness.nodes.run()
    assert embedded.tokens == vlm.greedy({"input_ids": torch.tensor([prompt])}, NEW_TOKENS)
    assert with_image.tokens == harness.expected(PROMPT, images=[image])


def test_a_node_refuses_pieces_that_do_not_fit_and_goes_on(harness):
    image = fresh_image()
    [submit] = harness.submits(body_of(PROMPT, image_data=to_base64(image)))
    first, second, *_ = submit.options.media
    wrong = [[second, first], [first, first], [replace(first, start=len(submit.prompt) - 1)]]
    wrong += [[replace(first, **change)] for change in ({"rows": 15}, {"data": b""}, {"is_encoded": True})]
    refused = [harness.start(replace(submit, options=replace(submit.options, media=media))) for media in wrong]
    good = harness.start(submit)
    harness.nodes.run()
    assert all("the media do not fit" in answer.refusal for answer in refused)
    assert good.tokens == harness.expected(PROMPT, images=[image])


@pytest.mark.parametrize("takes_strings", [False, True])
def test_an_image_in_a_tools_result_reaches_the_model(vlm, tmp_path, takes_strings):
    (tmp_path / "template").write_text(
        "{{ tools }}{% for m in messages %}{{ m.role }}{{ m.tool_calls }}:"
        "{% if m.content is string or m.role == 'tool' %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    result = {
        "role": "tool",
        "tool_call_id": "a",
        "content": [text("seen"), part("image_url", data_url(fresh_image()))],
    }
    with router_for(vlm.folder, chat_template=str(tmp_path / "template") if takes_strings else None) as router:
        router.post(CHAT, {"messages": [{"role": "user", "content": "hi"}, call, result]})
        [submit] = router.node.submits
        assert len(submit.options.media) == TILES
        assert "seen<fake_token_around_image>" in router.processor.tokenizer.decode(submit.prompt)


def test_the_responses_api_gives_images_the_same_prompt_as_a_chat_also_from_a_stored_response(router):
    first, second = data_url(fresh_image()), data_url(fresh_image())
    shown = {"role": "user", "content": [{"type": "input_image", "image_url": first, "detail": "auto"}]}
    use = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": second}]}
    stored = router.post("/v1/responses", {"input": [shown, use], "max_output_tokens": 0})
    router.post("/v1/responses", {"input": [result], "previous_response_id": stored["id"], "max_output_tokens": 1})
    submit = router.node.submits[-1]
    assert len(submit.options.media) == 2 * TILES

    asked = {"role": "user", "content": [part("image_url", first)]}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    seen = {"role": "tool", "tool_call_id": "a", "content": [part("image_url", second)]}
    assert router.post("/tokenize", {"messages": [asked, call, seen]})["tokens"] == submit.prompt


def test_the_messages_api_gives_a_tools_image_the_same_prompt_as_a_chat(router):
    image, hello = fresh_image(), {"role": "user", "content": "hi"}
    source = {"type": "base64", "media_type": "image/png", "data": to_base64(image)}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
    body = {"messages": [hello, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]}
    router.post("/v1/messages", body | {"max_tokens": 1})
    submit = router.node.submits[-1]
    assert len(submit.options.media) == TILES
    assert router.post("/v1/messages/count_tokens", body) == {"input_tokens": len(submit.prompt)}

    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    seen = {"role": "tool", "tool_call_id": "a", "content": [part("image_url", data_url(image))]}
    assert router.post("/tokenize", {"messages": [hello, call, seen]})["tokens"] == submit.prompt
