"""A node's utilization by phase, from the step that it is running and its model of step times.

Routers average these samples. Decode is not measured by busy time, as a node with one stream is always busy: it is the
share of the decode throughput that the node would have with the largest batch that its pool and ITL target allow.
"""

from math import inf

from kvrelay.protocol.stats import Utilization, is_next_turn
from kvrelay.scheduler.itl_target import MIN_PREFILL_SHARE
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import StepPlan
from kvrelay.scheduler.step_cost import StepWork

_TARGET_SHARE = 0.96  # that a decode step may take, as contexts grow and the model has errors
_REACHABLE = 0.6  # a target sets no limit if an empty step takes more than this share of it
_FITTED_STEPS = 16


def measure_utilization(scheduler: Scheduler, step: StepPlan, sequences: list[Sequence]) -> Utilization | None:
    """`sequences` are all that the node has accepted. None if it has no ITL target, and so no model."""
    if not (target := scheduler.itl_target):
        return None
    seconds, pool = target.model.seconds, scheduler.pool
    empty, allowed = seconds(StepWork(0)), _TARGET_SHARE * target.seconds
    is_limited = target.model.steps >= _FITTED_STEPS and empty < _REACHABLE * allowed

    work = StepWork.of((span.start, len(span.tokens)) for span in step)
    decodes = StepWork(sum(len(span.tokens) == 1 for span in step), work.context)
    prefill, decode = float(bool(step)), 0.0
    if decodes.rows:
        whole, batch = seconds(work), max(seconds(decodes) - empty, 1e-9)
        by_target = (allowed - empty) / batch if is_limited else inf
        growth = min(by_target, pool.slots / decodes.rows, max(1.0, pool.capacity / max(1, decodes.context)))
        prefill, decode = max(0.0, 1 - seconds(decodes) / whole), (empty / growth + batch) / whole

    prompt = next((each for each in scheduler.running if each.num_computed < each.prompt_length), None)
    is_prefilling_next_turn = prompt is not None and is_next_turn(prompt.cached_tokens, prompt.prompt_length)
    if not is_limited:
        return Utilization(prefill, decode, is_prefilling_next_turn)
    contexts = [len(each.tokens) for each in sequences if not each.is_for_peer]  # a peer's will not be decoded here
    accepted = StepWork(len(contexts), sum(contexts))
    token = max(seconds(StepWork(0, pool.capacity)) - empty, 1e-9) / pool.capacity
    spare, for_prompts = (allowed - seconds(accepted)) / token, MIN_PREFILL_SHARE * allowed / token
    return Utilization(
        prefill, decode, is_prefilling_next_turn, spare_tokens=round(spare), prompt_margin=round(for_prompts)
    )
