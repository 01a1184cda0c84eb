"""Times `generate` of `transformers` on the same lengths, as one batch in this process."""

import time
from pathlib import Path
from typing import Any

import torch

from kvrelay.bench.workloads import Lengths
from kvrelay.engine.devices import find_device


class TransformersTimer:
    """The baseline: times `generate` of `transformers` on the same lengths, as one batch in this process."""

    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        from transformers import AutoModelForCausalLM  # slow to import

        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=None)
        self._model.to(find_device(device))
        self._model.generation_config.eos_token_id = None

    def __call__(self, lengths: Lengths) -> float:
        [(prompt_tokens, new_tokens)] = set(lengths)
        prompts = torch.randint(self._model.config.vocab_size, (len(lengths), prompt_tokens), device=self._model.device)
        started = time.perf_counter()
        mask = torch.ones_like(prompts)
        output = self._model.generate(prompts, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False).cpu()
        assert output.shape[1] == prompt_tokens + new_tokens
        return time.perf_counter() - started
