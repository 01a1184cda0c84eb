"""Small random draft heads, built from the layers of `transformers`, and the draft logits that their papers give."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from tests.support.models import VOCAB, random_model

HIDDEN, TARGET_LAYERS, BLOCK, MASK = 64, [1, 2, 0], 5, 7
LAYERS_BEFORE = [layer - 1 for layer in TARGET_LAYERS]


def _linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=2 * inputs**-0.5)
    return layer


def _norm(size=HIDDEN):
    norm = nn.RMSNorm(size, eps=1e-6)
    nn.init.normal_(norm.weight, 1, 0.2)
    return norm


class _Head(nn.Module):
    """`draft_logits` takes the known tokens and the draft tokens, and gives the logits that each draft came from."""

    def __init__(self, target, family, layers, draft_vocab, window):
        """With a `window`, the first layer slides."""
        super().__init__()
        self.window = window
        donor = random_model(family, seed=3, num_hidden_layers=layers, head_dim=16, num_key_value_heads=1).model
        self.layers, self.norm, self.fc = donor.layers, donor.norm, _linear(3 * HIDDEN, HIDDEN)
        self.__dict__.update(target=target, donor=donor, target_ids=torch.arange(VOCAB))  # which are not saved
        if draft_vocab != VOCAB:
            self.target_ids = torch.randperm(VOCAB)[:draft_vocab].sort().values
            self.lm_head = _linear(HIDDEN, draft_vocab)
            self.register_buffer("d2t", self.target_ids - torch.arange(draft_vocab))

    def save(self, folder, config):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        name = "midlayer" if config.get("architectures") == ["LlamaForCausalLMEagle3"] else "layers.0"
        save_file({k.replace("layers.0", name): v for k, v in self.state_dict().items()}, folder / "model.safetensors")
        return {"draft_model": str(folder)}

    def _layer_config(self):
        kinds = ["sliding_attention"] + ["full_attention"] * (len(self.layers) - 1)
        sliding = {"layer_types": kinds, "sliding_window": self.window, "use_sliding_window": True}
        return self.donor.config.to_diff_dict() | (sliding if self.window else {})

    def _target_states(self, tokens):
        states = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        return [states[layer][0] for layer in TARGET_LAYERS]

    def _embed(self, tokens):
        return getattr(self, "embed_tokens", self.target.model.embed_tokens)(torch.tensor(tokens))

    def _attend(self, layer, x, is_causal, window=None):
        mask = torch.full((1, 1, len(x), len(x)), -torch.inf if is_causal else 0.0).triu(1)
        mask += torch.full_like(mask, -torch.inf).tril(-(window or len(x)))
        rope = self.donor.rotary_emb(x, torch.arange(len(x))[None])
        return layer.self_attn(x[None], position_embeddings=rope, attention_mask=mask)[0][0]

    def _logits(self, normalized, bias=0):
        logits = getattr(self, "lm_head", self.target.lm_head)(normalized) + bias
        return torch.full((len(logits), VOCAB), -torch.inf).index_copy(1, self.target_ids, logits)


class Eagle3(_Head):
    def __init__(self, target, family="llama", draft_vocab=VOCAB, has_embedding=False, window=None, **flags):
        super().__init__(target, family, 1, draft_vocab, window)
        self.flags, attention = flags, self.layers[0].self_attn
        attention.q_proj, attention.k_proj, attention.v_proj = (_linear(2 * HIDDEN, size) for size in (64, 16, 16))
        self.layers[0].hidden_norm = _norm()
        if has_embedding:
            self.embed_tokens = nn.Embedding(VOCAB, HIDDEN)
        if flags.get("norm_before_fc"):
            self.input_norm = _norm(3 * HIDDEN)
        if flags.get("fc_norm"):
            self.fc_norm = nn.ModuleList(_norm() for _ in range(3))

    def config(self, layout):
        layers, own = self._layer_config(), {"draft_vocab_size": len(self.target_ids)} | self.flags
        ids = {"eagle_aux_hidden_state_layer_ids": TARGET_LAYERS}
        if layout == "authors":
            return layers | own | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": ids}
        if layout == "deepspec":
            return layers | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": LAYERS_BEFORE}
        return own | ids | {"speculators_model_type": "eagle3", "transformer_layer_config": layers}

    def draft_logits(self, tokens, drafts):
        layer, read, logits = self.layers[0], self._target_states(tokens), []
        read = [norm(each) for norm, each in zip(getattr(self, "fc_norm", [nn.Identity()] * 3), read, strict=True)]
        states = self.fc(getattr(self, "input_norm", nn.Identity())(torch.cat(read, dim=1)))
        for count in range(len(drafts)):
            normalized = layer.hidden_norm(states)
            x = torch.cat([layer.input_layernorm(self._embed(tokens[1:] + drafts[:count])), normalized], dim=1)
            x = (normalized if self.flags.get("norm_before_residual") else states) + self._attend(
                layer, x, True, self.window
            )
            x = (x + layer.mlp(layer.post_attention_layernorm(x)))[-1:]
            logits.append(self._logits(self.norm(x)))
            states = torch.cat([states, self.norm(x) if self.flags.get("norm_output") else x])
        return torch.cat(logits)


class DFlash(_Head):
    def __init__(self, target, draft_vocab=VOCAB, markov_rank=0, window=None, non_causal=False):
        super().__init__(target, "qwen3", 2, draft_vocab, window)
        self.non_causal = non_causal
        self.hidden_norm, self.rank = _norm(), markov_rank
        if markov_rank:
            parts = {"markov_w1": nn.Embedding(VOCAB, markov_rank), "markov_w2": _linear(markov_rank, draft_vocab)}
            self.markov_head = nn.ModuleDict(parts)

    def config(self, layout):
        layers, own = self._layer_config(), {"block_size": BLOCK, "draft_vocab_size": len(self.target_ids)}
        own |= {"markov_rank": self.rank} if self.rank else {}
        own |= {"sliding_window_non_causal": True} if self.non_causal else {}
        if layout == "speculators":
            kind = {"speculators_model_type": "dspark" if self.rank else "dflash", "transformer_layer_config": layers}
            return own | kind | {"mask_token_id": MASK, "aux_hidden_state_layer_ids": TARGET_LAYERS}
        block = {"mask_token_id": MASK, "target_layer_ids": LAYERS_BEFORE}
        if self.rank:
            return layers | own | block | {"architectures": ["Qwen3DSparkModel"]}
        return layers | own | {"architectures": ["DFlashDraftModel"], "dflash_config": block}

    def draft_logits(self, tokens, drafts):
        context = self.hidden_norm(self.fc(torch.cat(self._target_states(tokens), dim=1)))
        x = self._embed(tokens[-1:] + [MASK] * (BLOCK - 1))
        for layer in self.layers:
            slides = self.window and layer is self.layers[0]
            seen = torch.cat([context[-self.window :] if slides else context, layer.input_layernorm(x)])
            is_causal = slides and not self.non_causal
            x = x + self._attend(layer, seen, is_causal, is_causal and self.window + 1)[-BLOCK:]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        if not self.rank:
            return self._logits(self.norm(x)[1 : 1 + len(drafts)])
        bias = self.markov_head.markov_w2(self.markov_head.markov_w1(torch.tensor(tokens[-1:] + drafts[:-1])))
        return self._logits(self.norm(x)[: len(drafts)], bias)


class MTP:
    """`donor` is a model of the target's family with one layer."""

    def __init__(self, target, donor):
        self.target, self.donor, self.is_qwen = target, donor, target.config.model_type.startswith("qwen")
        self.norms, self.projection = 0.2 * torch.randn(2, HIDDEN) + (not self.is_qwen), _linear(2 * HIDDEN, HIDDEN)

    def add_to(self, folder):
        """Adds its tensors to the target's checkpoint, under their published names."""
        self.donor.save_pretrained(folder / "donor")
        donated, prefix = load_file(folder / "donor/model.safetensors"), f"model.layers.{len(self.target.model.layers)}"
        layer, names = prefix, ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        if self.is_qwen:
            prefix, layer, names = "mtp", "mtp.layers.0", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        values = *self.norms, self.projection.weight, self.donor.model.norm.weight
        tensors = {f"{prefix}.{name}.weight": value.detach().clone() for name, value in zip(names, values, strict=True)}
        tensors |= {layer + name.partition("layers.0")[2]: each for name, each in donated.items() if "layers.0" in name}
        saved = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        save_file(saved | tensors, folder / "model.safetensors")
        return {"draft_mtp": "on"}

    def draft_logits(self, tokens, drafts):
        model, eps = self.target.model, self.target.config.rms_norm_eps
        states = model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        for count in range(len(drafts)):
            both = zip((model.embed_tokens(torch.tensor(tokens[1:] + drafts[:count])), states), self.norms, strict=True)
            x = torch.cat([functional.rms_norm(x, [HIDDEN], weight + self.is_qwen, eps) for x, weight in both], dim=1)
            output = self.donor.model(inputs_embeds=self.projection(x)[None]).last_hidden_state[0]
            states = torch.cat([states, output[-1:]])
        return self.target.lm_head(states[-len(drafts) :])


def record_drafts(node):
    """A list that gets (the newest token's position, the logits, the draft tokens) for each step of one sequence.

    The node must run without CUDA graphs.
    """
    proposer, steps, samples = node.rank.resources.serving.executor._runner._proposer, [], []

    def sample(logits, *rest, original=proposer.model.ops.sample):
        samples.append((logits.clone(), original(logits, *rest)))
        return samples[-1][1]

    def propose(plan, on_bands, original=proposer.propose):
        samples.clear()
        original(plan, on_bands)
        if samples:
            logits, tokens = (torch.cat(each)[: len(plan) - 1] for each in zip(*samples, strict=True))
            steps.append((plan[0].start, logits, tokens.tolist()))

    proposer.model.ops = replace(proposer.model.ops, sample=sample)
    proposer.propose = propose
    return steps
