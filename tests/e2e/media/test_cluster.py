"""Media through real processes."""

import os
import signal

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from kvrelay.checkpoint.files import find_model
from tests.support.cluster import cluster, events, generate_body
from tests.support.media_files import chat_body, data_url, fresh_image, fresh_sound, part, text, to_base64, wav
from tests.support.media_models import Reference

PROMPT = "look at <image> and say"


def test_images_are_answered_cached_and_moved_to_another_node(vlm):
    red, blue, moved = *(Image.new("RGB", (50, 30), colour) for colour in ("red", "blue")), fresh_image()
    with cluster(vlm.folder, decode=2, step_tokens=40, faults="step_delay=0.01") as client:
        for image in (red, blue):
            results = client.post("/generate", generate_body(PROMPT, 10, n=2) | {"image_data": to_base64(image)})
            expected = vlm.greedy(vlm.inputs(PROMPT, images=[image]), 10)
            assert [(each["output_ids"], each["meta_info"]["cached_tokens"]) for each in results] == [(expected, 0)] * 2
        again = client.post("/generate", generate_body(PROMPT, 10) | {"image_data": to_base64(blue)})
        assert (again["output_ids"], again["meta_info"]["cached_tokens"]) == (expected, 128)
        client.assert_no_fallback()
        with torch.inference_mode():
            state = vlm.model.model(**vlm.inputs(PROMPT, images=[red])).last_hidden_state[0, -1]
        embedding = client.post("/encode", {"text": PROMPT, "image_data": to_base64(red)})["embedding"]
        assert torch.allclose(torch.tensor(embedding), state / state.norm(), atol=1e-4)
        client.assert_clean()

        with client.open(
            "/generate", generate_body(PROMPT, 150) | {"image_data": to_base64(moved), "stream": True}
        ) as stream:
            stream.readline(), stream.readline()
            for node in client.nodes().values():  # the prefill node too, so that the image must be encoded again
                if node["role"] == "prefill" or node["sequences"]:
                    os.kill(node["pids"][0], signal.SIGKILL)
            last = events(stream.read())[-1]
        assert last["output_ids"] == vlm.greedy(vlm.inputs(PROMPT, images=[moved]), 150)
        assert client.call("/cluster")[1]["moves"] >= 1


@pytest.mark.long
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 2)])
def test_ranks_share_the_encoding_of_images(vlm, prefill_tp, decode_tp):
    flags = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "tp_backend": "gloo", "step_tokens": 40}
    with cluster(vlm.folder, **flags) as client:
        images = [fresh_image(), fresh_image(20, 90)]
        results = client.post(
            "/generate", generate_body("", 10) | {"text": [PROMPT] * 2, "image_data": [*map(to_base64, images)]}
        )
        expected = [vlm.greedy(vlm.inputs(PROMPT, images=[image]), 10) for image in images]
        assert [result["output_ids"] for result in results] == expected
        client.assert_no_fallback()


@pytest.mark.long
def test_audio_is_right_on_two_ranks_when_hand_offs_fail(audio_lm):
    prompt, clips = "hear <|AUDIO|> and <|AUDIO|>", [[fresh_sound(30_000), fresh_sound(4000)] for _ in range(8)]
    flags = {"prefill_tp": 2, "tp_backend": "gloo", "step_tokens": 40, "failure_prob": 0.4, "fault_seed": 1}
    with cluster(audio_lm.folder, **flags) as client:
        for pair in clips:
            result = client.post(
                "/generate", generate_body(prompt, 10) | {"audio_data": [to_base64(wav(s)) for s in pair]}
            )
            assert result["output_ids"] == audio_lm.greedy(audio_lm.inputs(prompt, audio=pair), 10)
        assert client.call("/cluster")[1]["retries"] > 0
        client.assert_clean()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_smolvlm_equals_transformers_with_its_own_processor():
    folder = find_model("HuggingFaceTB/SmolVLM-256M-Instruct", weights=True)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    reference = Reference(folder, model, AutoProcessor.from_pretrained(folder, backend="pil"))
    image, question = Image.new("RGB", (800, 190), "white"), "What does the sign say?"
    ImageDraw.Draw(image).text((40, 20), "OPEN TODAY", "red", font_size=120)
    inputs = reference.inputs(reference.chat({"type": "image"}, text(question)), images=[image])
    expected = reference.greedy(inputs, 12)
    with cluster(folder, step_tokens=200) as client:
        body = chat_body(part("image_url", data_url(image)), text(question), max_tokens=12)
        reply = client.post("/v1/chat/completions", body)
        client.assert_no_fallback()
    said = reply["choices"][0]["message"]["content"]
    assert said == reference.processor.decode(expected, skip_special_tokens=True)
    assert "open today" in said.lower() and reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
