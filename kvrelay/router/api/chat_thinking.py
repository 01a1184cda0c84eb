"""The ways in which a chat request can ask for reasoning, in the words of several servers."""

from operator import attrgetter
from typing import Literal

from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import openai_requests, other_servers
from kvrelay.router.api.bodies import Json
from kvrelay.router.markup.habits import Habits
from kvrelay.router.markup.thinking import Effort

_SWITCHES = "reasoning_effort", "enable_thinking", "think", "thinking", "reasoning", "thinking_token_budget"
_switches_of, _UNSET = attrgetter(*_SWITCHES), (None,) * len(_SWITCHES)


class Thinking(Struct):
    """The `thinking` object of DeepSeek, SGLang and Anthropic."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    effort: Effort | None = None
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class Reasoning(Struct):
    """The `reasoning` object of OpenRouter."""

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


class ThinkingRequest(openai_requests.Request, kw_only=True):
    """The fields by which the clients of various servers turn reasoning on or off."""

    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    thinking: bool | Thinking | None = None
    reasoning: Reasoning | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True

    def hiding_field(self) -> str | None:
        """Returns the name of the field that asks to omit reasoning from the response, if any."""
        thinking, reasoning = self._objects()
        hides = {"include_reasoning": not self.include_reasoning, "reasoning.exclude": reasoning.exclude}
        hides["thinking.display"] = thinking.display == "omitted"
        return next((name for name, value in hides.items() if value), None)

    def thinking_variables(self, habits: Habits) -> Json:
        """Returns the chat template's variables for these fields. Raises if the template cannot do what they ask."""
        if self.include_reasoning and _switches_of(self) == _UNSET:
            return {}
        switches, efforts, budgets = self._requested()
        supported, can_reason = (
            habits.thinking,
            bool(habits.reasoning or habits.thinking.on or habits.thinking.has_effort),
        )
        if (hiding := self.hiding_field()) and can_reason and not habits.reasoning:
            raise RequestError(f"`{hiding}` needs to know how this model marks its reasoning: see --reasoning-parser")
        if not switches:
            return {}
        for given in (switches, efforts):
            if len(set(given.values())) > 1:
                raise RequestError(f"`{'` and `'.join(given)}` contradict each other")
        field, is_on = next(iter(switches.items()))
        limit = self.token_limit(default=None)
        for name, budget in budgets.items():
            if is_on and (limit is None or budget < limit):
                raise RequestError(f"`{name}` is not supported, unless it is 0, -1, or at least `max_tokens`")
        if not is_on:
            variables, is_possible = supported.off, bool(supported.off) or not can_reason
        elif efforts:
            field, effort = next(iter(efforts.items()))
            variables = supported.on | ({"reasoning_effort": effort} if supported.has_effort else {})
            is_possible = bool(variables)
        else:
            variables, is_possible = supported.on, can_reason
        if not is_possible:
            raise RequestError(f"`{field}` is not supported by this model's chat template")
        return variables

    def _objects(self) -> tuple[Thinking, Reasoning]:
        return self.thinking if isinstance(self.thinking, Thinking) else Thinking(), self.reasoning or Reasoning()

    def _requested(self) -> tuple[dict[str, bool], dict[str, str], dict[str, int]]:
        """Returns, each by field name: whether to reason, with what effort, and for how many tokens."""
        thinking, reasoning = self._objects()
        given: dict[str, object] = {
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.enable_thinking,
            "think": self.think,
            "thinking": self.thinking,
            "thinking.type": {"enabled": True, "disabled": False}.get(thinking.type or ""),
            "thinking.effort": thinking.effort,
            "reasoning.enabled": reasoning.enabled,
            "reasoning.effort": reasoning.effort,
        }
        limits = {
            "`, `".join(other_servers.THINKING_BUDGETS.split()): self.thinking_token_budget,
            "thinking.budget_tokens": thinking.budget_tokens,
            "reasoning.max_tokens": reasoning.max_tokens,
        }
        budgets = {name: value for name, value in limits.items() if value is not None and value != -1}
        efforts = {name: value for name, value in given.items() if isinstance(value, str)}
        switches = {name: value for name, value in given.items() if isinstance(value, bool)}
        if all(switches.values()):  # An effort or a budget has no effect beside a switch that is off.
            switches |= {name: effort != "none" for name, effort in efforts.items()}
        if all(switches.values()):
            switches |= {name: budget != 0 for name, budget in budgets.items()}
        return switches, efforts, budgets
