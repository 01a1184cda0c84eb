"""Random prompts, and the greedy float32 answers that `transformers` gives to them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

MIN_MARGIN = 1e-3  # between the two best logits; under it, another order of summation may rightly pick the other
_MAX_PROMPT_TOKENS = 160
_MAX_REPLY_TOKENS = 40  # that a conversation adds after each answer
_BATCH = 64


@dataclass(frozen=True, slots=True)
class Case:
    prompt: list[int]
    answer: list[int]
    earlier: tuple["Case", ...] = ()  # the turns of its conversation, which its client sends first
    # These are for a cluster with tenants.
    key: str | None = None
    model: str | None = None
    cache_salt: str | None = None
    is_new: bool = False  # to its tenant and model, so none of it may be cached


@dataclass(frozen=True, slots=True)
class Reference:
    cases: list[Case]
    near_ties: int  # prompts dropped for a margin under `MIN_MARGIN`


def compute_reference(folder: Path, count: int, new_tokens: int, seed: int, turns: int = 1) -> Reference:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answered = _answered(model, new_tokens, turns, random.Random(seed))
    cases: list[Case] = []
    near_ties = 0
    while len(cases) < count:
        case, margin = next(answered)
        if margin < MIN_MARGIN:
            near_ties += 1
        else:
            cases.append(case)
    return Reference(cases, near_ties)


def _answered(model: Any, new_tokens: int, turns: int, rng: random.Random) -> Iterator[tuple[Case, float]]:
    """The last turns of endless conversations, each with the narrowest margin by which one of their tokens won."""

    def words(most: int) -> list[int]:
        return rng.choices(range(model.config.vocab_size), k=rng.randint(1, most))

    while True:
        cases, margins = _answer(model, [words(_MAX_PROMPT_TOKENS) for _ in range(_BATCH)], new_tokens)
        for _ in range(turns - 1):
            prompts = [case.prompt + case.answer + words(_MAX_REPLY_TOKENS) for case in cases]
            later, later_margins = _answer(model, prompts, new_tokens)
            cases = [replace(new, earlier=(*old.earlier, old)) for old, new in zip(cases, later, strict=True)]
            margins = margins.minimum(later_margins)
        yield from zip(cases, margins.tolist(), strict=True)


def _answer(model: Any, prompts: list[list[int]], new_tokens: int) -> tuple[list[Case], torch.Tensor]:
    greedy = {"max_new_tokens": new_tokens, "do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
    width = max(map(len, prompts))
    padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
    inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long(), "pad_token_id": 0}
    output = model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
    best = torch.stack([logits.topk(2).values for logits in output.logits])  # [step, prompt, 2]
    return list(map(Case, prompts, output.sequences[:, width:].tolist())), (best[..., 0] - best[..., 1]).amin(0)
