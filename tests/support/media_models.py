"""Small random models that take media, with their processors, and the answers that `transformers` gives for them."""

from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from chaos.live.models import TINY
from kvrelay.bench.shapes import write_tokenizer

SIDE, TILE_ROWS, RATE = 32, 16, 16_000
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}

_SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|AUDIO|>"]
_SPECIAL += ["<|audio_bos|>", "<|audio_eos|>", *(f"<row_{y}_col_{x}>" for y in "123" for x in "123")]
# Like SmolVLM's as it was first published, it shows nothing of a message whose content is a string.
_LISTS_ONLY = (
    "{% for m in messages %}{{ m.role }}:{{ '' if m.content[0].type == 'image' else ' ' }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


class Reference(NamedTuple):
    folder: Any
    model: Any
    processor: Any

    def inputs(self, text, **media):
        options = {"sampling_rate": RATE} if "audio" in media else {}
        return self.processor(text=text, return_tensors="pt", **media, **options)

    def chat(self, *content):
        return self.processor.apply_chat_template([{"role": "user", "content": [*content]}], add_generation_prompt=True)

    @torch.inference_mode()
    def greedy(self, inputs, new_tokens, **options):
        ids = self.model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=None, **options)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()


def vision_model(folder, family="idefics3", **text):
    tokenizer = _tokenizer(folder)
    vision = LAYERS | {"image_size": SIDE, "patch_size": 4}
    fields = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": 0, "scale_factor": 2}
    config = transformers.AutoConfig.for_model(family, text_config=TINY | text, vision_config=vision, **fields)
    sizes = {"size": {"longest_edge": 3 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
    pixels = Idefics3ImageProcessorPil(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25], **sizes)
    processor = transformers.Idefics3Processor(pixels, tokenizer, TILE_ROWS, _LISTS_ONLY)
    return saved_with_large_weights(folder, transformers.AutoModelForImageTextToText, config, processor)


def audio_model(folder, **text):
    """It takes 2 s."""
    tokenizer = _tokenizer(folder)
    audio = {"d_model": 32, "encoder_ffn_dim": 48, "encoder_layers": 2, "encoder_attention_heads": 2}
    config = transformers.Qwen2AudioConfig(
        text_config=TINY | text,
        audio_config=audio | {"num_mel_bins": 24, "max_source_positions": 100},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(24, chunk_length=2), tokenizer)
    return saved_with_large_weights(folder, transformers.AutoModelForSeq2SeqLM, config, processor)


def _tokenizer(folder):
    write_tokenizer(TINY["vocab_size"] - len(_SPECIAL), folder)
    return transformers.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"), extra_special_tokens=_SPECIAL)


@torch.no_grad()
def saved_with_large_weights(folder, kind, config, processor):
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # large, so that one wrong row changes the answer
        parameter += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():  # Gemma 4's, which would otherwise change nothing
        if name.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            buffer.copy_((1 + torch.rand_like(buffer)) * (-1 if name.endswith("min") else 1))
    model.generation_config.pad_token_id = 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Reference(folder, model, processor)
