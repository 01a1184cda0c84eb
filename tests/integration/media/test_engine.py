"""Configs, memory, random weights and narrow types."""

import copy
import json
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoConfig

from kvrelay.checkpoint.families import read_config, read_fields
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.layers.parallel import TensorParallelGroup
from kvrelay.engine.media_encoder import load_media_encoder
from kvrelay.engine.sizing import choose_sizes
from kvrelay.protocol.errors import OperatorError
from kvrelay.protocol.sampling_params import MediaPiece, OutputOptions
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.media import images, worker
from kvrelay.router.media.inputs import sentinel_for
from kvrelay.router.media.jobs import read_processor_config
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.settings import NodeSettings
from tests.integration.media.harness import NEW_TOKENS, MediaHarness, body_of
from tests.support.adapters import digests, random_adapter
from tests.support.cluster import generate_body
from tests.support.engine import errors
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.media_files import fresh_image, fresh_sound, to_base64
from tests.support.models import random_model


@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "qwen2_audio"])
def test_what_a_config_leaves_out_is_as_in_transformers(family):
    sparse = {"text_config": {"vocab_size": 160_000, "rms_norm_eps": 1e-5}, "scale_factor": 1}
    whole = AutoConfig.for_model(family, **json.loads(json.dumps(sparse))).to_dict()
    assert read_fields(sparse | {"model_type": family}) == read_fields(whole)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"text_config": {"model_type": "gemma"}}, "llama or qwen2, not 'gemma'"),
        ({"vision_config": {"num_channels": 4}}, "`num_channels`"),
        ({"vision_config": {"image_size": 256, "hidden_act": "relu"}}, "hidden_act"),
        ({"scale_factor": 3}, "`scale_factor`"),
        ({"image_token_id": 600}, "outside the vocabulary"),
        ({"quantization_config": {"quant_method": "hqq"}}, "`quantization_config`"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(vlm, change, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((vlm.folder / "config.json").read_text()) | change))
    with pytest.raises(OperatorError, match=words):
        read_config(tmp_path)


def test_a_processor_may_have_the_older_files_and_is_refused_if_it_does_not_fit(vlm, tmp_path):
    encoder, path = read_config(vlm.folder).media_encoder, tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps({"size": {"longest_edge": 64}, "video_sampling": {"fps": 2, "max_frames": 8}}))
    config = read_processor_config(tmp_path, encoder)
    assert (config.longest_edge, config.fps, config.max_frames) == (64, 2, 8)
    path.write_text(json.dumps({"max_image_size": {"longest_edge": 64}}))
    with pytest.raises(OperatorError, match="`max_image_size`"):
        read_processor_config(tmp_path, encoder)


def test_a_template_for_lists_gets_them_also_to_continue_a_message(vlm):
    messages = [{"role": "user", "content": f"{sentinel_for('image')}a"}, {"role": "assistant", "content": "It is"}]
    text = Tokenizer(vlm.folder).template.render(
        ChatPrompt(messages, add_generation_prompt=False, continue_final_message=True)
    )
    assert text == "user:<image>a<end_of_utterance>\nassistant: It is"


def test_a_template_for_strings_gets_media_tags_in_them(vlm, tmp_path):
    (path := tmp_path / "own.jinja").write_text("{% for m in messages %}{{ '[' + m.content + ']' }}{% endfor %}")
    chat = ChatPrompt([{"role": "user", "content": f"a{sentinel_for('image')}b{sentinel_for('video')}"}])
    assert Tokenizer(vlm.folder, str(path)).template.render(chat) == "[a<image>b<video>]"


@pytest.mark.parametrize("name", ["vlm", "audio_lm"])
def test_the_encoders_weights_are_counted(name, request):
    reference = request.getfixturevalue(name)
    theirs = [p for n, p in reference.model.named_parameters() if not re.search("text_model|language_model|lm_head", n)]
    assert read_config(reference.folder).media_encoder.parameters == sum(p.numel() for p in theirs if p.dim() > 1)


def test_the_encoder_takes_its_memory_before_the_pool():
    text = {"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 600}
    config = read_fields({"model_type": "qwen2_audio", "text_config": text, "audio_token_index": 0})
    settings = NodeSettings(device="cpu", memory=2)
    choose_sizes(settings, replace(config, media_encoder=None), ParallelConfig())
    with pytest.raises(OperatorError, match=r"the weights take 2\.4, working memory 0\.3"):
        choose_sizes(settings, config, ParallelConfig())


@pytest.mark.parametrize("settings", [{"load_format": "dummy"}, {"quantization": "fp8"}, {"dtype": "bfloat16"}])
def test_an_image_shapes_the_answer_with_other_weights(vlm, router, settings):
    harness = MediaHarness(vlm, router, **settings)
    submits = [harness.submits(body_of("a <image>", image_data=to_base64(fresh_image())))[0] for _ in range(2)]
    wanted = OutputOptions(states_from=len(submits[0].prompt) - 1)
    answers = [harness.start(replace(each, options=replace(each.options, outputs=wanted))) for each in submits]
    harness.nodes.run()
    one, other = (np.frombuffer(answer.aux_outputs.states, np.float32) for answer in answers)
    assert np.isfinite([one, other]).all() and not np.allclose(one[:64], other[:64], atol=1e-4)


def test_a_draft_model_changes_no_answer(vlm, router, tmp_path):
    random_model().save_pretrained(tmp_path)
    shutil.copy(vlm.folder / "tokenizer.json", tmp_path)
    harness, image = MediaHarness(vlm, router, draft_model=str(tmp_path)), fresh_image()
    assert harness.tokens("a <image>", image_data=to_base64(image)) == harness.expected("a <image>", images=[image])


def test_an_adapter_of_the_text_model_equals_peft(vlm, router, tmp_path):
    targets, image = r".*text_model.*\.(q|v|down)_proj", fresh_image()
    adapted = vlm._replace(model=random_adapter(vlm.model, tmp_path, spread=0.5, target_modules=targets))
    harness, inputs = MediaHarness(vlm, router, lora=[f"it={tmp_path}"]), vlm.inputs("a <image>", images=[image])
    [submit] = harness.submits(body_of("a <image>", image_data=to_base64(image)))
    ours = harness.start(replace(submit, options=replace(submit.options, adapter=digests(harness.nodes)["it"])))
    base = harness.start(submit)
    harness.nodes.run()
    assert ours.tokens == adapted.greedy(inputs, NEW_TOKENS) != vlm.greedy(inputs, NEW_TOKENS) == base.tokens


@pytest.mark.long
def test_a_step_with_media_stays_out_of_the_graphs(vlm, router):
    image = fresh_image(9, 9)
    body = generate_body("a<image>", 3) | {"image_data": {"url": to_base64(image), "detail": "low"}}
    with as_on_a_gpu():
        [answer] = MediaHarness(vlm, router, max_sequences=1, step_tokens=16, kv_tokens=64).answers(body)
    assert answer.tokens == vlm.greedy(vlm.inputs("a<image>", images=[image], do_image_splitting=False), 3)


@pytest.mark.parametrize("name", ["vlm", "audio_lm"])
@torch.inference_mode()
def test_in_bfloat16_the_encoder_is_as_close_to_float32_as_that_of_transformers(name, request):
    """On a GPU if there is one, where it also must not wait for the device."""
    reference, seen = request.getfixturevalue(name), []
    saved = find_checkpoint(str(reference.folder))
    sizes = choose_sizes(NodeSettings(dtype="bfloat16", kv_tokens=64), saved.config, ParallelConfig())
    encoding, config = (
        load_media_encoder(saved, sizes, TensorParallelGroup()),
        read_processor_config(saved.folder, saved.config.media_encoder),
    )
    if name == "vlm":
        inputs = reference.inputs("<image>", images=[image := fresh_image()])
        data = [(tile, 16) for tile in images.split_into_tiles(image, config, splits=True)[0]]
    else:
        inputs = reference.inputs("<|AUDIO|>", audio=[sound := fresh_sound(32_000)])
        data = [worker.log_mel_spectrogram(sound, config)]
    for dtype in (torch.float32, torch.bfloat16):
        model = copy.deepcopy(reference.model).to(dtype)
        last = next(m for n, m in model.named_modules() if n.endswith(("connector", "multi_modal_projector")))
        last.register_forward_hook(lambda _module, _input, output: seen.append(output.flatten(0, 1).float()))
        model(**inputs)
    encoding.warm_up()
    with never_waiting(sizes.device):
        ours = torch.cat(encoding._encode([MediaPiece(0, rows, b"", False, each) for each, rows in data]))
    assert errors(ours.float().cpu(), seen[0]).mean() <= 1.1 * errors(seen[1], seen[0]).mean()


@contextmanager
def never_waiting(device):
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")
