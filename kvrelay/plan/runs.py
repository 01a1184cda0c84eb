"""One simulated run, judged as `kvrelay bench` judges a real one."""

from kvrelay.bench.settings import Targets
from kvrelay.bench.summary import Outcome, Summary, summarize
from kvrelay.sim.replay import Answer


def summary(answers: list[Answer], targets: Targets) -> Summary:
    seconds = max(answer.ended for answer in answers)
    return summarize("simulated", None, seconds, list(map(_outcome, answers)), [], [], 0.0, targets)


def _outcome(answer: Answer) -> Outcome:
    request, tokens = answer.request, answer.request.output_tokens
    outcome = Outcome(
        1000 * request.at, 1000 * (answer.ended - request.at), tokens, prompt_tokens=request.prompt_tokens
    )
    if answer.refusal:
        outcome.error = f"HTTP {answer.refusal.status}: {answer.refusal.reason}"
    else:
        outcome.ttft_ms = 1000 * (answer.first_token - request.at)
        outcome.tpot_ms = 1000 * (answer.ended - answer.first_token) / (tokens - 1) if tokens > 1 else None
        outcome.cached_tokens, outcome.output_tokens, outcome.chunks = answer.cached_tokens, tokens, tokens
    return outcome
