"""Audio from a request's body to the tokens, against `transformers` with its own processor."""

import re
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.integration.media.harness import NEW_TOKENS, MediaHarness, body_of, refusal, router_for
from tests.support.media_files import chat_body, data_url, fresh_sound, npy, part, text, to_base64, wav

PROMPT = "hear <|audio_bos|><|AUDIO|><|audio_eos|> and say"


@pytest.fixture
def harness(audio_lm, audio_router):
    return MediaHarness(audio_lm, audio_router)


def test_a_chat_with_audio_clips_equals_transformers_across_a_hand_off(harness):
    clips = [fresh_sound(32_000), fresh_sound(9_001)]
    first = {"type": "input_audio", "input_audio": {"data": to_base64(wav(clips[0])), "format": "wav"}}
    body = chat_body(first, text("or"), part("audio_url", data_url(wav(clips[1]), "audio/wav")), max_tokens=NEW_TOKENS)
    prompt = harness.reference.chat({"type": "audio"}, text("or"), {"type": "audio"})
    assert harness.answers(body, "/v1/chat/completions")[0].tokens == harness.expected(prompt, audio=clips)
    assert harness.encoded == {"prefill": 2, "decode": 0}
    assert (
        harness.router.call("/model_info")[1].items()
        >= {"has_audio_understanding": True, "model_type": "qwen2_audio"}.items()
    )


def test_audio_clips_of_every_length_are_right_in_one_batch(harness):
    clips = [fresh_sound(samples) for samples in (961, 1280, 1281, 1600, 1600, 1601, 31_681, 31_999)]
    answers = harness.answers(
        body_of("", text=[PROMPT] * len(clips), audio_data=[to_base64(wav(each)) for each in clips])
    )
    assert [answer.tokens for answer in answers] == [harness.expected(PROMPT, audio=[each]) for each in clips]


def test_precomputed_features_and_ids_need_no_encoder_and_no_tokenizer(harness):
    sound, seen = fresh_sound(20_000), []
    projector = next(m for name, m in harness.reference.model.named_modules() if name.endswith("multi_modal_projector"))
    with projector.register_forward_hook(lambda _module, _input, output: seen.append(output)):
        expected = harness.expected(PROMPT, audio=[sound])
    item = {"feature": to_base64(npy(seen[0][0, :31].numpy().astype(np.float64))), "format": "precomputed_embedding"}
    with router_for(harness.reference.folder, has_text=False) as harness.router:
        assert harness.tokens(harness.reference.processor.tokenizer.encode(PROMPT), audio_data=item) == expected
    assert harness.encoded["prefill"] == 0


def test_a_checkpoint_may_have_the_names_of_the_modules(audio_lm, audio_router, tmp_path):
    shutil.copytree(audio_lm.folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(audio_lm.folder / "model.safetensors")
    names = {name: "model." + re.sub(r"(\.model)+\.", ".", name) for name in tensors}
    names["language_model.lm_head.weight"] = "lm_head.weight"
    save_file({names[name]: tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    harness, sound = MediaHarness(audio_lm._replace(folder=tmp_path), audio_router), fresh_sound(5000)
    assert harness.tokens(PROMPT, audio_data=to_base64(wav(sound))) == harness.expected(PROMPT, audio=[sound])


def test_many_short_audio_clips_are_spread_over_steps(audio_lm, audio_router):
    harness, prompts = MediaHarness(audio_lm, audio_router, step_tokens=200), [f"{n} <|AUDIO|>" for n in range(8)]
    launch, counts = harness.nodes.prefill.rank.launch, []
    harness.nodes.prefill.rank.launch = lambda plan, pushes: (counts.append(len(plan)), launch(plan, pushes))[1]
    harness.answers(body_of("", text=prompts, audio_data=[to_base64(wav(fresh_sound(400))) for _ in prompts]))
    assert (max(counts), harness.encoded["prefill"]) == (3, 8)


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (wav(fresh_sound(40_000)), "longer than the 2 seconds"),
        (wav(fresh_sound(4000), rate=1), "`audio_data`"),
        (wav(fresh_sound(320)), "too short"),
        (wav(fresh_sound(320))[:44], "`audio_data`"),
        (b"not a sound", "is not a sound"),
    ],
    ids=["long", "stretched", "short", "empty", "other"],
)
def test_bad_audio_is_refused(audio_router, item, words):
    assert words in refusal(audio_router, body_of(PROMPT, audio_data=to_base64(item)))
