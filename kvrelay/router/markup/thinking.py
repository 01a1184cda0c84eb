"""The template variables that turn a model's reasoning on or off, and set its effort."""

from dataclasses import replace
from typing import Any, Literal, get_args

from kvrelay.router.text.chat import OPENER, Chat, Template

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SWITCHES = ("enable_thinking", "thinking")


class ThinkingSwitches:
    """The template variables that turn reasoning on or off, or set its effort: those that change what it renders."""

    def __init__(self, template: Template, samples: list[Chat], is_opaque: bool) -> None:
        """An opaque template is one that renders no sample. It is given every variable."""
        self.prompts: set[str] = set()  # every sample prompt rendered here

        def rendered(variables: dict[str, Any]) -> tuple[str, ...]:
            prompts = tuple(template.try_render(replace(chat, variables=variables)) for chat in samples)
            self.prompts.update(prompts)
            return prompts

        names = [name for name in _SWITCHES if is_opaque or rendered({name: True}) != rendered({name: False})]
        self.on: dict[str, Any] = dict.fromkeys(names, True)
        efforts = {rendered(self.on | {"reasoning_effort": effort}) for effort in get_args(Effort)}
        self.has_effort = is_opaque or len(efforts) > 1

        off: dict[str, Any] = dict.fromkeys(names, False)
        if self.has_effort and (is_opaque or any(rendered(off | {"reasoning_effort": "none"}))):
            off["reasoning_effort"] = "none"
        is_obeyed = names or not any(prompt.rstrip().endswith(OPENER) for prompt in rendered(off))
        self.off = off if is_obeyed else {}
