"""Media through real processes."""

import os
import signal

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from kvrelay import Engine
from kvrelay.checkpoint.files import find_model
from kvrelay.protocol.errors import RequestError
from tests.support.cluster import cluster, events, generate_body
from tests.support.image_models import FAMILIES, image_model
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
@pytest.mark.parametrize("name", FAMILIES)
def test_whole_images_are_right_at_unequal_tp(name, tmp_path):
    reference, tp_sizes = image_model(tmp_path, name), (2, 1) if [*FAMILIES].index(name) % 2 else (1, 2)
    prompt, images = f"a {reference.tag} b {reference.tag} c", [fresh_image(), fresh_image(20, 90)]
    with cluster(tmp_path, prefill_tp=tp_sizes[1], decode_tp=tp_sizes[0], tp_backend="gloo", step_tokens=75) as client:
        result = client.post("/generate", generate_body(prompt, 10) | {"image_data": [*map(to_base64, images)]})
        assert result["output_ids"] == reference.greedy(reference.inputs(prompt, images), 10)
        client.assert_no_fallback()


@pytest.mark.long
def test_an_engine_takes_pil_images_and_its_sessions_keep_them(tmp_path):
    reference, images = image_model(tmp_path, "qwen3_vl"), [fresh_image(), fresh_image(20, 90)]
    greedy, tag = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}, reference.tag

    def expected(text, images, *earlier):
        """`earlier` are the positions and the ids of the outputs of earlier turns."""
        inputs = reference.inputs(text, images)
        ids = inputs["input_ids"][0].tolist()
        for at, output in earlier:
            ids[at:at] = output
        ids = torch.tensor([ids])
        types = (ids == reference.model.config.image_token_id).long()
        return reference.greedy(inputs | {"input_ids": ids, "mm_token_type_ids": types}, 4)

    with Engine(model=str(tmp_path), dtype="float32", device="cpu") as engine:
        batch = engine.generate([f"a{tag}"] * 2, greedy, image_data=[images[0], [images[1].convert("CMYK")]])
        assert [each["output_ids"] for each in batch] == [expected(f"a{tag}", [image]) for image in images]

        session = engine.open_session()

        def turn(text, rid, parent, image=None, **options):
            params = {"id": session, "rid": parent} | options
            result = engine.generate(text, greedy, rid=rid, session_params=params, image_data=image)
            return result["meta_info"]["prompt_tokens"], result["output_ids"]

        first = turn(f"a{tag}", "1", None, images[0])
        second = turn(f"b{tag}", "2", "1", images[1])
        assert second[1] == expected(f"a{tag}b{tag}", images, first)
        engine.flush_cache()
        assert turn("c", "3", "2")[1] == expected(f"a{tag}b{tag}c", images, first, second)
        assert turn("c", "4", "2", offset=first[0])[1] == expected(f"a{tag}c", images[:1])
        with pytest.raises(RequestError, match="cuts the media in tokens 2 to"):
            turn("c", "5", "2", offset=5)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "gemma4-e2b"])
def test_a_tower_is_updated_and_saved_with_its_model(name, tmp_path):
    (folder := tmp_path / "model").mkdir()
    reference, image, flags = image_model(folder, name), fresh_image(), {"dtype": "float32", "device": "cpu"}
    inputs, greedy = (
        reference.inputs(reference.tag, [image]),
        {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True},
    )
    with Engine(model=str(folder), **flags) as engine:
        before = engine.generate(reference.tag, greedy, image_data=image)["output_ids"]
        tower = {name: each for name, each in reference.model.state_dict().items() if "vision_tower" in name}
        engine.update_weights_from_tensor({name: each.mul_(1.5) for name, each in tower.items()})
        after = engine.generate(reference.tag, greedy, image_data=image)["output_ids"]
        assert before != after == reference.greedy(inputs, 8)
        engine.save_sharded_model(path=str(tmp_path / "save"))
    with Engine(model=str(tmp_path / "save"), **flags) as engine:
        assert engine.generate(reference.tag, greedy, image_data=image)["output_ids"] == after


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


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_vl_moe", {"prefill_pp": 3, "decode_dp": 2}),  # each later stage adds some of the tower's features
        ("qwen3_5_moe", {"prefill_dp": 2, "prefill_tp": 2}),
        ("gemma3", {"prefill_pp": 2}),
    ],
    ids=str,
)
def test_stages_and_replicas_answer_images(name, layout, tmp_path):
    vlm, images = image_model(tmp_path, name), [fresh_image(), fresh_image(20, 90)]
    prompt = f"look at {vlm.tag} and say"
    with cluster(vlm.folder, tp_backend="gloo", step_tokens=40, **layout) as client:
        for image in images:  # one at a time, so that a replica is idle
            result = client.post("/generate", generate_body(prompt, 10) | {"image_data": to_base64(image)})
            assert result["output_ids"] == vlm.greedy(vlm.inputs(prompt, images=[image]), 10)
        client.assert_no_fallback()
