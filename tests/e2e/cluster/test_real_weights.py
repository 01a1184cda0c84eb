"""Real weights on a GPU, across a hand-off: the error against float32 is no more than rounding explains.

A cluster answers some chats, and gives the logprobs of the likeliest tokens at each position. `transformers` then
scores the same tokens: once in float32, and once with the cluster's rounding. The models take 3.5 GB to download.
"""

from contextlib import nullcontext
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from kvrelay.checkpoint.files import find_model
from tests.support.cluster import cluster, generate_body
from tests.support.fp8 import RoundedGemms, with_rounded_kv
from tests.support.media_files import to_base64
from tests.support.models import SMOLLM

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

SMOLVLM, GRANITE = "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
DEVICE, NEW_TOKENS, TOP = "cuda", 96, 32
# From CUDA graphs to two chunks with cuDNN, and on different texts.
DOCUMENT_TOKENS = 0, 30, 100, 250, 500, 900, 1400, 1900, 2400, 2900, 3400, 4000
TEXT = "\n".join(topics[name] for name in sorted(topics))  # Python's own manual
ROUNDINGS = {"bfloat16": {}, "fp8": {"quantization": "fp8", "kv_dtype": "fp8"}}


class Chats:
    """Each has the body of its request, and the inputs of `transformers`."""

    def __init__(self, folder, has_images):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._processor = None
        if has_images:  # `AutoProcessor` may want torchvision
            pixels, template = Idefics3ImageProcessorPil.from_pretrained(folder), self._tokenizer.chat_template
            self._processor = transformers.Idefics3Processor(pixels, self._tokenizer, 64, template)
        self.bodies, self.inputs = [], []
        for index, tokens in enumerate(DOCUMENT_TOKENS):
            images = [_sign(index)] if has_images and index % 2 else []
            room = tokens - len(self._inputs("", images)[1]["input_ids"][0]) - 8  # for the template and the image
            document = self._tokenizer.encode(TEXT[index * 25_000 :][:25_000], add_special_tokens=False)[: max(0, room)]
            text, inputs = self._inputs(self._tokenizer.decode(document), images)
            body = generate_body(text, NEW_TOKENS) | {"return_logprob": True, "top_logprobs_num": TOP}
            self.bodies.append(
                body | {"return_prompt_token_ids": True, "image_data": [*map(to_base64, images)] or None}
            )
            self.inputs.append(inputs)

    def _inputs(self, document, images):
        question = f"{document}\nExplain {'the image' if images else 'how Python works'} at length."
        if not self._processor:
            text = self._tokenizer.apply_chat_template(_chat(question), add_generation_prompt=True, tokenize=False)
            return text, self._tokenizer(text, return_tensors="pt")
        content = [{"type": "image"}] * len(images) + [{"type": "text", "text": question}]
        text = self._processor.apply_chat_template(_chat(content), add_generation_prompt=True)
        return text, self._processor(text=text, images=images or None, return_tensors="pt")


def _chat(content):
    return [{"role": "user", "content": content}]


def _sign(index):
    image = Image.new("RGB", (800, 190), (255, 255, 20 * index))
    ImageDraw.Draw(image).text((40, 20), f"GATE {index}", "red", font_size=120)
    return image


def load(folder, has_images, dtype):
    kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(DEVICE)


@torch.inference_mode()
def logprobs(model, chats, answers, rounding=None):
    """At each position of each answer, of the whole vocabulary."""
    rows = []
    for inputs, answer in zip(chats.inputs, answers, strict=True):
        given = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]])], dim=1).to(DEVICE)}
        if "pixel_values" in inputs:
            given["pixel_values"] = inputs["pixel_values"].to(DEVICE, model.dtype)
        with rounding or nullcontext():
            rows.append(model(**given, logits_to_keep=NEW_TOKENS).logits[0].float().log_softmax(-1).cpu())
    return torch.cat(rows)


def rounded_logprobs(folder, has_images, rounding, chats, answers):
    if rounding == "bfloat16":
        return logprobs(load(folder, has_images, torch.bfloat16), chats, answers)
    model = load(folder, has_images, torch.float32)
    with_rounded_kv(decoder := model.model.text_model if has_images else model.model)
    result = logprobs(model, chats, answers, gemms := RoundedGemms(decoder))
    assert gemms.calls >= 6 * len(decoder.layers) * len(answers)
    return result


def error(values, ids, exact):
    """The root mean square over a position's likeliest tokens, averaged over the positions."""
    return (values - exact.gather(1, ids)).square().mean(1).sqrt().mean().item()


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", [SMOLLM, SMOLVLM, GRANITE], ids=["smollm", "smolvlm", "granite"])
def test_the_error_is_at_most_a_tenth_more_than_that_of_transformers(name, rounding):
    folder, has_images = find_model(name, weights=True), name == SMOLVLM
    chats, sizes = Chats(folder, has_images), {"kv_tokens": 65536, "step_tokens": 2560}
    with cluster(folder, device=DEVICE, dtype="bfloat16", **ROUNDINGS[rounding], **sizes) as client:
        results = client.post_at_once("/generate", chats.bodies)
        client.assert_no_fallback()
        client.assert_clean()
    prompts, answers = ([result[field] for result in results] for field in ("prompt_token_ids", "output_ids"))
    assert prompts == [inputs["input_ids"][0].tolist() for inputs in chats.inputs]

    tops = [row for result in results for row in result["meta_info"]["output_top_logprobs"]]
    ours, ids = (torch.tensor([[entry[column] for entry in row] for row in tops]) for column in (0, 1))
    exact = logprobs(load(folder, has_images, torch.float32), chats, answers)
    theirs = rounded_logprobs(folder, has_images, rounding, chats, answers)
    our_error, their_error = error(ours, ids, exact), error(*theirs.topk(TOP), exact)
    our_best, their_best = ((tokens == exact.argmax(1)).sum().item() for tokens in (ids[:, 0], theirs.argmax(1)))
    print(
        f"{name} in {rounding}, prompts of up to {max(map(len, prompts))} tokens: error {our_error:.4f} against "
        f"{their_error:.4f}, ratio {our_error / their_error:.2f}; float32's best token {our_best} times against "
        f"{their_best}, of {len(ids)}"
    )
    assert our_error <= 1.1 * their_error
