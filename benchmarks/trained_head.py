"""An EAGLE-3 head that `speculators` trains, and its tokens a step there and here: `python -m benchmarks.trained_head`

It needs `pip install speculators==0.9.0`, and is sized for a Llama of a few hundred million parameters. The model
writes both sides of the chats that the head learns from, so training needs no data set.
"""

import json
import time
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import torch
import typer
from speculators import Eagle3DraftModel
from speculators.losses import resolve_loss_config
from speculators.models.eagle3.data import shift_batch
from speculators.models.metrics import compute_accepted_length_counts
from speculators.train.optimizers import split_named_params_for_muon
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from kvrelay import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT_TOKENS, DRAFT_VOCAB_SIZE = 3, 16_384
ANSWER_TEMPERATURE = 0.3
STEPS_PER_TARGET_PASS = 8
SPEC_COUNTS = "verify_ct", "accept_token_num"
DEVICE, DTYPE = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
LOSS = resolve_loss_config("kl_div", "eager")  # the fused one tunes itself for longer than it would save

Sample = dict[str, Tensor]
app = typer.Typer()


@app.callback()
def avoid_compiling() -> None:
    """Trains a draft head, or compares its acceptance in `speculators` and in kvrelay."""
    torch.compiler.set_stance("force_eager")
    torch.backends.cuda.enable_cudnn_sdp(False)  # which builds a plan for each length


@app.command()
def train(
    folder: Path,
    model: str = MODEL,
    writing_seconds: float = 23,
    training_seconds: float = 41,
    chats_at_once: int = 896,
    chat_tokens: int = 321,
    chats_per_step: int = 12,
) -> None:
    """Saves a new head in `folder`."""
    torch.manual_seed(0)
    target = load_target(model)
    chats = torch.cat([write_chats(target, chats_at_once, chat_tokens) for _ in progress(writing_seconds)])
    print(f"{len(chats):,} chats of {chat_tokens} tokens", flush=True)
    head = new_head(target, chats)
    fit(head, training_batches(target, head, chats, chats_per_step), training_seconds)
    weights = {name: each for name, each in head.bfloat16().state_dict().items() if name != "embed_tokens.weight"}
    head.save_pretrained(folder, state_dict=weights)


@app.command()
def compare(
    folder: Path, questions: Path, model: str = MODEL, new_tokens: int = 256, draft_quantization: str = "none"
) -> None:
    """Prints tokens a step on greedy answers. `questions` is like MT-Bench's question.jsonl; first turns are asked."""
    chats = [[{"role": "user", "content": json.loads(line)["turns"][0]}] for line in questions.read_text().splitlines()]
    prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    drafting = {"draft_model": str(folder), "draft_tokens": DRAFT_TOKENS, "draft_fixed": True}
    sizes = {"kv_tokens": 16_384, "host_cache_tokens": 0, "max_sequences": 16, "step_tokens": 512}
    with Engine(model=model, dtype=DTYPE, draft_quantization=draft_quantization, **drafting, **sizes) as engine:
        answers = engine.generate(input_ids=prompts, sampling_params={"temperature": 0, "max_new_tokens": new_tokens})
    steps, accepted = (sum(each["meta_info"].get(f"spec_{name}", 0) for each in answers) for name in SPEC_COUNTS)
    print(f"kvrelay: {1 + accepted / steps:.3f} tokens a step, in {steps:,} steps", flush=True)

    target = load_target(model)
    head = load_head(folder, target)
    counts: Counter[str] = Counter()
    for prompt, answer in zip(prompts, answers, strict=True):
        counts.update(library_counts(target, head, prompt, answer["output_ids"]))
    accuracies = [counts[f"full_acc_{n}_sum"] / counts[f"full_acc_{n}_total"] for n in range(DRAFT_TOKENS)]
    print(f"speculators, step by step: {counts['tokens'] / counts['steps']:.3f}, in {counts['steps']:,.0f} steps")
    print(
        f"speculators, from every position: {1 + sum(accuracies):.3f}, of full_acc", *map("{:.3f}".format, accuracies)
    )


def progress(seconds: float) -> Iterator[float]:
    """The share of `seconds` that has passed, until all has."""
    began = time.monotonic()
    while (share := (time.monotonic() - began) / seconds) < 1:
        yield share


def load_target(model: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE).requires_grad_(False)


def load_head(folder: Path, target: PreTrainedModel) -> Eagle3DraftModel:
    config = Eagle3DraftModel.config_class.from_pretrained(folder)
    config.speculators_config.verifier.name_or_path = target.name_or_path
    config.transformer_layer_config._attn_implementation = "sdpa"
    head = Eagle3DraftModel.from_pretrained(folder, config=config, dtype=DTYPE).to(DEVICE)
    head.embed_tokens = target.model.embed_tokens  # which was not saved; the library would leave it uninitialized
    return head


def write_chats(target: PreTrainedModel, count: int, length: int) -> Tensor:
    """[count, length]. The model goes on from the start of a user's turn: freely in that turn, then nearly greedily."""
    tokenizer = AutoTokenizer.from_pretrained(target.name_or_path)
    opening, _ = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False).split("\0")
    columns, cache = [torch.tensor([tokenizer.encode(opening, add_special_tokens=False)] * count, device=DEVICE)], None
    temperatures = torch.ones(count, 1, device=DEVICE)
    for _ in range(length - columns[0].shape[1]):
        output = target(columns[-1], past_key_values=cache, logits_to_keep=1)
        cache, weights = output.past_key_values, (output.logits[:, -1] / temperatures).softmax(1)
        columns.append((weights / torch.empty_like(weights).exponential_()).argmax(1, keepdim=True))
        temperatures.masked_fill_(columns[-1] == tokenizer.eos_token_id, ANSWER_TEMPERATURE)
    return torch.cat(columns, dim=1)


def new_head(target: PreTrainedModel, chats: Tensor) -> Eagle3DraftModel:
    """One layer like the target's, with the commonest tokens of `chats` as its vocabulary."""
    layer = deepcopy(target.config)
    layer.num_hidden_layers, layer.tie_word_embeddings = 1, False
    frequencies = dict(enumerate(chats.flatten().bincount(minlength=layer.vocab_size).tolist()))
    d2t, t2d = build_vocab_mappings_from_distribution(frequencies, DRAFT_VOCAB_SIZE, layer.vocab_size)
    head = Eagle3DraftModel.from_training_args(
        layer,
        t2d=t2d,
        d2t=d2t,
        verifier_name_or_path=target.name_or_path,
        draft_vocab_size=DRAFT_VOCAB_SIZE,
        draft_attn_impl="sdpa",
        ttt_steps=DRAFT_TOKENS,
        norm_before_residual=True,
        fc_norm=True,
        norm_output=True,
    )
    head.norm.load_state_dict(head.verifier_norm.state_dict())  # it has the target's LM head too
    return head.to(DEVICE)


def samples_of(target: PreTrainedModel, head: Eagle3DraftModel, chats: Tensor) -> list[Sample]:
    """Each chat with the target's hidden states, as the library's data loader gives it."""
    before_norm: list[Tensor] = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.extend(inputs)):
        states = target.model(chats, output_hidden_states=True, use_cache=False).hidden_states
    read = torch.cat([states[layer] for layer in head.target_layer_ids], dim=2)
    positions = torch.arange(chats.shape[1], device=DEVICE)
    shared = {"position_ids": positions, "loss_mask": positions >= 0, "lengths": torch.tensor([len(positions)])}
    return [
        shift_batch(shared | {"input_ids": ids, "hidden_states": inner, "verifier_last_hidden_states": last})
        for ids, inner, last in zip(chats, read, before_norm[0], strict=True)
    ]


def packed(samples: list[Sample]) -> Sample:
    """Samples of one length, as one row."""
    batch = {name: torch.cat([each[name] for each in samples])[None] for name in samples[0] if name != "lengths"}
    documents = torch.arange(len(samples), device=DEVICE).repeat_interleave(len(samples[0]["input_ids"]))
    return batch | {"document_ids": documents[None]}


def training_batches(target: PreTrainedModel, head: Eagle3DraftModel, chats: Tensor, size: int) -> Iterator[Sample]:
    while True:
        for some in chats[torch.randperm(len(chats))].split(size * STEPS_PER_TARGET_PASS):
            samples = samples_of(target, head, some)
            yield from (packed(samples[start : start + size]) for start in range(0, len(samples), size))


def fit(head: Eagle3DraftModel, batches: Iterator[Sample], seconds: float, peak_rate: float = 4e-3) -> None:
    matrices, others = split_named_params_for_muon(head)
    optimizers = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(others)
    for step, share in enumerate(progress(seconds), 1):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DTYPE == "bfloat16"):
            _, loss, metrics = head(**next(batches), ttt_steps=DRAFT_TOKENS, loss_config=LOSS)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = peak_rate * min(step / 20, 1 - share)
            optimizer.step()
            optimizer.zero_grad()
        if step % 100 == 0:
            accuracy = metrics["full_acc_0_sum"] / metrics["full_acc_0_total"]
            print(f"step {step}: loss {loss.item():.2f}, first draft token right {accuracy:.1%}", flush=True)


@torch.no_grad()
def library_counts(
    target: PreTrainedModel, head: Eagle3DraftModel, prompt: list[int], answer: list[int]
) -> dict[str, float]:
    """The library's validation metrics on an answer, and its `tokens` and `steps` when it drafts as a server does.

    Validation drafts from every position. A server skips those whose token it has accepted, which are easier ones.
    """
    batch = packed(samples_of(target, head, torch.tensor([prompt + answer], device=DEVICE)))
    ids = batch["input_ids"][0]
    batch["loss_mask"] = batch["position_ids"] >= len(prompt)
    drafts, _, metrics = head(**batch, ttt_steps=DRAFT_TOKENS, loss_config=LOSS)
    drafted = torch.cat(drafts).T
    following = torch.cat([ids[1:], ids.new_full([DRAFT_TOKENS], -1)]).unfold(0, DRAFT_TOKENS, 1)
    correct, valid = (drafted + head.d2t[drafted] == following).cpu(), (following >= 0).cpu()
    counts, row = Counter({name: value.item() for name, value in metrics.items()}), len(prompt) - 1
    while row < len(ids) - 1:
        tokens, _ = compute_accepted_length_counts(correct[None, row], valid[None, row])
        counts.update(tokens=int(tokens), steps=1)
        row += int(tokens)
    return counts


if __name__ == "__main__":
    app()
