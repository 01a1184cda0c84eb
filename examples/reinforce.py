"""Teaches a model to write commas, by REINFORCE. A disaggregated cluster rolls out with each step's weights.

python examples/reinforce.py --rounds 8
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay import Engine

PROMPTS = ["My favourite animals are", "On the beach we saw", "The shop sells", "Yesterday, my sister"]
SAMPLES = 8  # for each prompt
TOLERANCE = 2e-3  # of a logprob in float32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--favour", default=",", help="the text that is rewarded")
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument("--tokens", type=int, default=12, help="in each rollout")
parser.add_argument("--learning-rate", type=float, default=3e-5)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
prompts = AutoTokenizer.from_pretrained(args.model)(PROMPTS).input_ids


def reward(text: str) -> float:
    return text.count(args.favour) / args.tokens


def trainer_logprobs(prompt: list[int], rollouts: list[dict]) -> torch.Tensor:
    """The trainer's logprobs of the rollouts' tokens, as [rollout, new token]."""
    ids = torch.tensor([prompt + rollout["output_ids"] for rollout in rollouts], device=device)
    logits = model(ids[:, :-1], logits_to_keep=args.tokens).logits
    return logits.log_softmax(-1).gather(-1, ids[:, -args.tokens :, None]).squeeze(-1)


def roll_out(engine: Engine, seed: int) -> list[list[dict]]:
    """The samples of each prompt."""
    params = {"n": SAMPLES, "max_new_tokens": args.tokens, "ignore_eos": True, "sampling_seed": seed}
    rollouts = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
    return [rollouts[start : start + SAMPLES] for start in range(0, len(rollouts), SAMPLES)]


@torch.no_grad()
def gap(groups: list[list[dict]]) -> float:
    """The largest difference between the cluster's logprob of a token and the trainer's."""
    ours = torch.cat([*map(trainer_logprobs, prompts, groups)]).cpu()
    theirs = [[each[0] for each in r["meta_info"]["output_token_logprobs"]] for group in groups for r in group]
    return (ours - torch.tensor(theirs)).abs().max().item()


def step(groups: list[list[dict]]) -> float:
    """Returns the mean reward."""
    rewards = torch.tensor([[reward(rollout["text"]) for rollout in group] for group in groups], device=device)
    for prompt, group, advantages in zip(prompts, groups, rewards - rewards.mean(1, keepdim=True), strict=True):
        (-advantages * trainer_logprobs(prompt, group).sum(1)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return rewards.mean().item()


# The pools are small, to leave the trainer room on a GPU; and even these short prompts are handed off.
flags = {"dtype": "float32", "kv_tokens": 4096, "local_prefill_below": 0, "sampling_defaults": "openai"}
with Engine(model=args.model, prefill=1, decode=1, **flags) as engine:
    groups = roll_out(engine, seed=0)
    for number in range(1, args.rounds + 1):
        mean_reward = step(groups)
        stale = gap(groups)
        engine.update_weights_from_tensor(model.named_parameters(), weight_version=f"step-{number}")
        groups = roll_out(engine, seed=number)
        fresh = gap(groups)
        print(f"round {number}: reward {mean_reward:.3f}, logprob gap {stale:.1e} before the push, {fresh:.1e} after")
        assert fresh < TOLERANCE < stale
        assert {r["meta_info"]["weight_version"] for group in groups for r in group} == {f"step-{number}"}

    print(f"a last rollout: {PROMPTS[0]}{groups[0][0]['text']!r}")
    for node in engine.get_cluster()["nodes"]:
        print(f"{node['id']} computed {node['prompt_tokens_computed']} prompt tokens", end=" ")
        print(f"and received {node['kv_bytes_received']} bytes of KV")
