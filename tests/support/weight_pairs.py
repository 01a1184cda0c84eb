"""Two random models of each family, and a rank's engine whose weights are to change from one to the other."""

import copy
from dataclasses import replace

import numpy as np
import torch

from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.checkpoint.shard import Shard
from kvrelay.engine import executor, model_runner
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.layers.parallel import TensorParallelGroup
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.engine.sizing import choose_sizes
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from kvrelay.settings import NodeSettings
from tests.support.engine import reference_logits, tail_for
from tests.support.families import BAMBA, DEEPSEEK_V2, DEEPSEEK_V3, GRANITE_HYBRID, random_generic, random_hybrid
from tests.support.families import GEMMA_FAMILIES as GEMMAS
from tests.support.families import MOE_FAMILIES as MIXTURES
from tests.support.media_models import audio_model, vision_model
from tests.support.models import fresh_prompt, random_model

BIASED = {"attention_bias": True, "mlp_bias": True}
FAMILIES = {
    "llama": lambda _: random_model(**BIASED),
    "qwen3-tied": lambda _: random_model("qwen3", head_dim=32, tie_word_embeddings=True),
    "mixtral": lambda _: random_model(**MIXTURES["mixtral"], num_local_experts=4),
    "qwen3-moe": lambda _: random_model(**MIXTURES["qwen3"]),
    "deepseek-v2": lambda _: random_model(**DEEPSEEK_V2, attention_bias=True),
    "deepseek-v3": lambda _: random_model(**DEEPSEEK_V3, attention_bias=True),
    "gemma3": lambda _: random_model(attn_implementation="eager", **GEMMAS["gemma3"]),
    "granite": lambda _: random_hybrid(**GRANITE_HYBRID),
    "granite-experts": lambda _: random_hybrid(
        **GRANITE_HYBRID | {"num_local_experts": 4, "shared_intermediate_size": 128}
    ),
    "bamba": lambda _: random_hybrid(**BAMBA, mamba_proj_bias=True),
    "seeing": lambda folder: vision_model(folder).model,
    "hearing": lambda folder: audio_model(folder).model,
    "gpt2": lambda _: random_generic("gpt2"),
    "gpt_neox": lambda _: random_generic("gpt_neox"),
    "olmoe": lambda _: random_generic("olmoe"),
}
GENERIC = "gpt2", "gpt_neox", "olmoe"
PROMPT, STEPS = [token % 500 for token in fresh_prompt(13, seed=1)], [[(0, 0, 12)], [(0, 12, 13)]]


@torch.no_grad()
def old_and_new(family, folder):
    """They differ in every weight, and are saved in `old` and `new`."""
    (folder / "old").mkdir()
    old = FAMILIES[family](folder / "old")
    new = copy.deepcopy(old)
    for tensor in new.state_dict().values():
        tensor += 0.05 * torch.randn_like(tensor)
    old.save_pretrained(folder / "old"), new.save_pretrained(folder / "new")
    return old, new


def sized(saved, shard, **settings):
    defaults = {"dtype": "float32", "kv_tokens": 256, "max_sequences": 1, "step_tokens": 16}
    sizes = choose_sizes(NodeSettings(**defaults | settings), saved.config, shard)
    return replace(sizes, tail_pages=sizes.pages if sizes.retention else 0)


def loaded_weights(folder, shard, **settings):
    saved = find_checkpoint(str(folder))
    return model_runner.load_models(saved, None, sized(saved, shard, **settings), TensorParallelGroup(shard)).weights


class LoadedEngine:
    def __init__(self, folder, draft=None, **settings):
        saved = find_checkpoint(str(folder), weights=settings.get("load_format") != "dummy")
        self.sizes = sizes = sized(saved, Shard(), **settings)
        self.models = model_runner.load_models(
            saved, draft and find_checkpoint(str(draft)), sizes, TensorParallelGroup()
        )
        self.weights, model = self.models.weights, self.models.model
        self._seen = seen = torch.zeros(1, model.config.vocab_size, device=sizes.device)
        sample = model.ops.sample
        model.ops = replace(model.ops, sample=lambda x, *rest: (seen.copy_(x[:1]), sample(x, *rest))[1])
        self.start()

    def start(self):
        model, sizes = self.models.model, self.sizes
        self.memory = KvMemory.allocate(
            model.config, Shard(), sizes, lambda n, device: torch.zeros(n, dtype=torch.uint8, device=device)
        )
        self.executor = executor.make_executor(ModelRunner(model, None, self.memory, sizes, self.models.encoding))

    def write(self, tensors):
        return [each for name, tensor in tensors.items() for each in self.weights.write(name, tensor)]

    def logits(self):
        pages, logits = np.arange(self.sizes.pages, dtype=np.int32), []
        for [(_, start, end)] in STEPS:
            tail = tail_for(self.sizes, pages, start, end)
            self.executor.launch([Span(PROMPT[start:end], start, pages, SamplingParams(1), state_pages=tail)]).result()
            logits.append(self._seen.to("cpu", copy=True))
        return torch.cat(logits)

    @torch.inference_mode()
    def outputs(self):
        """The logits, and what any encoder makes of a piece."""
        if not (encoding := self.models.encoding):
            return self.logits()
        data = torch.full((1, encoding.tower.max_input_bytes), 62, dtype=torch.uint8, device=self.sizes.device)
        return torch.cat([self.logits().flatten(), encoding.tower(data).flatten().cpu()])

    def assert_answers_as(self, model):
        torch.testing.assert_close(self.logits(), reference_logits(model, [PROMPT], STEPS), atol=5e-4, rtol=0)


def assembled(residents, name):
    whole = torch.full(residents[0].shapes[name], torch.nan)
    for resident in residents:
        for part, piece in resident.pieces(name):
            whole[part] = piece
    return whole
