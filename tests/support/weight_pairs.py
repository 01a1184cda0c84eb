"""Two random models of each family, and a rank's engine whose weights are to change from one to the other."""

import copy

import numpy as np
import torch

from kvrelay.engine.executor import make_executor
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.engine.weights.sources import EXPERT_ID_TABLE
from tests.support.deepseek_relatives import random_relative
from tests.support.deepseek_v4 import random_deepseek_v4
from tests.support.engine import allocate_kv, greedy_span, load_rank, record_logits, reference_logits
from tests.support.families import (
    BAMBA,
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    GEMMA4_MODELS,
    GEMMA_FAMILIES,
    GRANITE_HYBRID,
    MOE_FAMILIES,
    NEMOTRON_3_LATENT,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    QWEN4,
    QWEN4_NGRAMS,
    random_gemma4,
    random_generic,
    random_hybrid,
)
from tests.support.media_models import audio_model, vision_model
from tests.support.models import fresh_prompt, random_model

BIASED = {"attention_bias": True, "mlp_bias": True}
FAMILIES = {
    "llama": lambda _: random_model(**BIASED),
    "qwen3-tied": lambda _: random_model("qwen3", head_dim=32, tie_word_embeddings=True),
    "mixtral": lambda _: random_model(**MOE_FAMILIES["mixtral"], num_local_experts=4),
    "qwen3-moe": lambda _: random_model(**MOE_FAMILIES["qwen3"]),
    "deepseek-v2": lambda _: random_model(**DEEPSEEK_V2, attention_bias=True),
    "deepseek-v3": lambda _: random_model(**DEEPSEEK_V3, attention_bias=True),
    "deepseek-v4": lambda _: random_deepseek_v4(),
    "glm-5": lambda _: random_relative("glm_moe_dsa", index_topk=8, attention_bias=True),
    "glm-4.5": lambda _: random_relative("glm4_moe"),
    "minimax-m2": lambda _: random_relative("minimax_m2"),
    "gemma3": lambda _: random_model(attn_implementation="eager", **GEMMA_FAMILIES["gemma3"]),
    "gemma4-e2b": lambda _: random_gemma4(**GEMMA4_MODELS["e2b"]),
    "granite": lambda _: random_hybrid(**GRANITE_HYBRID),
    "granite-experts": lambda _: random_hybrid(
        **GRANITE_HYBRID | {"num_local_experts": 4, "shared_intermediate_size": 128}
    ),
    "bamba": lambda _: random_hybrid(**BAMBA, mamba_proj_bias=True),
    "nemotron-3": lambda _: random_hybrid(**NEMOTRON_3_LATENT),
    "qwen3.5-moe": lambda _: random_hybrid(**QWEN3_5_MOE),
    "qwen4": lambda _: random_hybrid(**QWEN4),
    "qwen4-ngrams": lambda _: random_hybrid(**QWEN4_NGRAMS),
    "qwen3-next": lambda _: random_hybrid(**QWEN3_NEXT),
    "vision": lambda folder: vision_model(folder).model,
    "audio": lambda folder: audio_model(folder).model,
    "gpt2": lambda _: random_generic("gpt2"),
    "gpt_neox": lambda _: random_generic("gpt_neox"),
    "olmoe": lambda _: random_generic("olmoe"),
}
_SMALL = {"dtype": "float32", "kv_tokens": 256, "max_sequences": 1, "step_tokens": 16}
GENERIC = "gpt2", "gpt_neox", "olmoe"
PROMPT, STEPS = [token % 500 for token in fresh_prompt(13, seed=1)], [[(0, 0, 12)], [(0, 12, 13)]]


@torch.no_grad()
def old_and_new(family, folder):
    """They differ in every weight, and are saved in `old` and `new`."""
    (folder / "old").mkdir()
    old = FAMILIES[family](folder / "old")
    new = copy.deepcopy(old)
    for name, tensor in new.state_dict().items():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.randn_like(tensor)
        elif name.endswith(EXPERT_ID_TABLE):
            tensor.copy_(tensor.roll(1, 0))
    old.save_pretrained(folder / "old"), new.save_pretrained(folder / "new")
    return old, new


def loaded_weights(folder, shard, **flags):
    models, _ = load_rank(folder, shard, **_SMALL | flags)
    return models.weights


class LoadedEngine:
    def __init__(self, folder, **flags):
        self.models, self.sizes = load_rank(folder, **_SMALL | flags)
        self.weights = self.models.weights
        self._recorded = record_logits(self.models.model, self.sizes)
        self.start()

    def start(self):
        """Allocates the KV memory and makes the executor, as a node does at start-up and when it resumes."""
        model = self.models.model
        self.memory = allocate_kv(model, self.sizes, fill=0)
        self.executor = make_executor(ModelRunner(model, None, self.memory, self.sizes, self.models.media_encoder))

    def write(self, tensors):
        return [each for name, tensor in tensors.items() for each in self.weights.write(name, tensor)]

    def logits(self):
        pages, logits = np.arange(self.sizes.pages, dtype=np.int32), []
        for [(_, start, end)] in STEPS:
            self.executor.launch([greedy_span(self.sizes, PROMPT, start, end, pages)]).result()
            logits.append(self._recorded[:1].to("cpu", copy=True))
        return torch.cat(logits)

    @torch.inference_mode()
    def outputs(self):
        """The logits, and what any encoder makes of a piece."""
        if not (encoding := self.models.media_encoder):
            return self.logits()
        size, grid = encoding.tower.largest_input
        data = torch.full((1, size), 62, dtype=torch.uint8, device=self.sizes.device)
        return torch.cat([self.logits().flatten(), encoding.tower(data, grid).flatten().cpu()])

    def assert_answers_as(self, model):
        torch.testing.assert_close(self.logits(), reference_logits(model, [PROMPT], STEPS), atol=5e-4, rtol=0)


def assembled(all_ranks, name):
    whole = torch.full(all_ranks[0].shapes[all_ranks[0].canonical_name(name)], torch.nan)
    for weights in all_ranks:
        for part, piece in weights.pieces(name):
            whole[part] = piece
    return whole
