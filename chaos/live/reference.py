"""Random prompts, and the greedy float32 answers that `transformers` gives to them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

MIN_MARGIN = 1e-3  # between the two best logits; under it, another order of summation may rightly pick the other
_MAX_PROMPT_TOKENS = 160
_BATCH = 64


@dataclass(frozen=True, slots=True)
class Case:
    prompt: list[int]
    answer: list[int]
    # These are for a cluster with tenants.
    key: str | None = None
    model: str | None = None
    cache_salt: str | None = None
    is_new: bool = False  # to its tenant and model, so none of it may be cached


@dataclass(frozen=True, slots=True)
class Reference:
    cases: list[Case]
    near_ties: int  # prompts dropped for a margin under `MIN_MARGIN`


def compute_reference(folder: Path, count: int, new_tokens: int, seed: int) -> Reference:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answered = _answered(model, new_tokens, random.Random(seed))
    cases: list[Case] = []
    near_ties = 0
    while len(cases) < count:
        case, margin = next(answered)
        if margin < MIN_MARGIN:
            near_ties += 1
        else:
            cases.append(case)
    return Reference(cases, near_ties)


def _answered(model: Any, new_tokens: int, rng: random.Random) -> Iterator[tuple[Case, float]]:
    """Endless cases, each with the narrowest margin by which one of its tokens won."""
    greedy = {"max_new_tokens": new_tokens, "do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
    vocabulary = range(model.config.vocab_size)
    while True:
        prompts = [rng.choices(vocabulary, k=rng.randint(1, _MAX_PROMPT_TOKENS)) for _ in range(_BATCH)]
        padded = torch.tensor([[-1] * (_MAX_PROMPT_TOKENS - len(prompt)) + prompt for prompt in prompts])
        inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long(), "pad_token_id": 0}
        output = model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
        best = torch.stack([logits.topk(2).values for logits in output.logits])  # [step, prompt, 2]
        margins = (best[..., 0] - best[..., 1]).amin(0).tolist()
        yield from zip(map(Case, prompts, output.sequences[:, _MAX_PROMPT_TOKENS:].tolist()), margins, strict=True)
