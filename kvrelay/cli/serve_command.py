"""`kvrelay serve MODEL`: `kvrelay up` for a command line that was written for vLLM or SGLang."""

import os
import sys
from collections import deque
from dataclasses import replace
from typing import Any

from kvrelay.checkpoint.hubs import MODELSCOPE, is_hub_name
from kvrelay.cli.config_file import Argument, read_config
from kvrelay.cli.flags import FlagCommand, is_on
from kvrelay.cli.peer_flags import PEER_FLAGS, Flags
from kvrelay.protocol.errors import StartupError

HELP = """Serve a model, with vLLM's or SGLang's flags.

This is `kvrelay up`, and takes all its flags too. It starts no prefill node unless --prefill is given, so it uses as
many GPUs as those servers would. docs/guides/migrating.md lists their flags, such as --tensor-parallel-size.
"""


class ServeCommand(FlagCommand):
    """Translates other servers' flags, on the command line and in `--config`, to those of `kvrelay up`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["MODEL", "[OPTIONS]"]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.default_map = {"prefill": 0}
        typed = self._split(args)
        if any(argument.flag in ctx.help_option_names for argument in typed):
            return super().parse_args(ctx, ["--help"])
        configs = [argument.values for argument in typed if argument.flag == "--config"]
        if configs and (len(configs) > 1 or not configs[0]):
            raise StartupError("--config takes one file")
        in_file = read_config(configs[0][0]) if configs else []
        typed = [argument for argument in typed if argument.flag != "--config"]

        self._refuse_unsupported(ctx, in_file + typed)
        defaults = self._defaults(in_file + typed)
        ctx.default_map |= self.values_of(ctx, defaults) | self.values_of(ctx, self._translate_all(in_file))
        given = self.values_of(ctx, self._translate_all(typed))
        if "model" not in given | ctx.default_map and "KVRELAY_MODEL" not in os.environ:
            raise StartupError("name the model, as in `kvrelay serve Qwen/Qwen3-8B`")
        rest = super().parse_args(ctx, [])
        ctx.params |= given
        _follow_peer_variables(ctx.params)
        return rest

    def _split(self, args: list[str]) -> list[Argument]:
        """Groups the words as argparse would, where one flag can take several values."""
        arguments, words = [], deque(args)
        while words:
            if not words[0].startswith("-"):
                arguments.append(Argument(flag="--model", values=[words.popleft()]))
                continue
            name, has_value, value = words.popleft().partition("=")
            flag, values = name.replace("_", "-"), [value] if has_value else []
            takes = "nothing" if has_value else self._takes(flag)
            if takes == "one" and words:
                values.append(words.popleft())
            while takes == "several" and words and not words[0].startswith("-"):
                values.append(words.popleft())
            arguments.append(Argument(flag=flag, values=values))
        return arguments

    def _takes(self, flag: str) -> str:
        if flag in PEER_FLAGS:
            return PEER_FLAGS[flag].takes
        if option := self.options.get(flag):
            return "nothing" if option.is_flag else "one"
        return "several"

    def _refuse_unsupported(self, ctx: Any, arguments: list[Argument]) -> None:
        """Reports all the flags that need a change at once, as a moved command line often has several."""
        problems = []
        for argument in arguments:
            try:
                self.values_of(ctx, _translate(argument))
            except StartupError as error:
                problems.append(str(error))
        if problems:
            raise StartupError(". ".join(problems) + ". See docs/guides/migrating.md")

    def _defaults(self, arguments: list[Argument]) -> list[Argument]:
        """The defaults that the switches imply. It also tells the user of each switch that changes nothing."""
        switches = {each.flag: PEER_FLAGS[each.flag] for each in arguments if _is_peer_switch(each) and is_on(each)}
        for name, switch in switches.items():
            if switch.note:
                print(f"kvrelay: {name} changes nothing: {switch.note}", file=sys.stderr)
        defaults = {flag: value for switch in switches.values() for flag, value in switch.defaults.items()}
        return _as_arguments(defaults, where="")

    def _translate_all(self, arguments: list[Argument]) -> list[Argument]:
        """Two flags may set the same flag of ours only if they agree, or if it takes several values."""
        ours: dict[str, tuple[Argument, Argument]] = {}  # each with the argument that it came from
        for argument in arguments:
            for each in _translate(argument):
                earlier, source = ours.setdefault(each.flag, (each, argument))
                if earlier is not each and self.options[each.flag].multiple:
                    ours[each.flag] = replace(each, values=earlier.values + each.values), source
                elif earlier.values != each.values:
                    both = "is given twice" if source.flag == argument.flag else f"contradicts {source.flag}"
                    raise argument.error(f"{argument.flag} {both}")
        return [each for each, _ in ours.values()]


def _is_peer_switch(argument: Argument) -> bool:
    return argument.flag in PEER_FLAGS and PEER_FLAGS[argument.flag].takes == "nothing"


def _translate(argument: Argument) -> list[Argument]:
    """The flags of `kvrelay up` that an argument stands for."""
    if _is_peer_switch(argument) and not is_on(argument):
        opposite = Argument(flag=f"--no-{argument.flag[2:]}", values=[], where=argument.where)
        return _translate(opposite) if opposite.flag in PEER_FLAGS else []
    if not (peer := PEER_FLAGS.get(argument.flag)):
        return [argument]
    if peer.takes == "several" and [value.lower() for value in argument.values] == ["false"] and argument.where:
        return []  # an unsupported switch that a file turns off
    if peer.takes == "one" and len(argument.values) != 1:
        raise argument.error(f"{argument.flag} takes one value")
    try:
        flags = peer.convert(argument.values[0] if peer.takes == "one" else argument.values)
    except ValueError as error:
        raise argument.error(f"{argument.flag}: {error}") from None
    origin = "" if argument.flag in flags else argument.flag
    return _as_arguments(flags, where=": ".join(filter(None, (argument.where, origin))))


def _as_arguments(flags: Flags, where: str) -> list[Argument]:
    return [
        Argument(flag=flag, values=[value] if isinstance(value, str) else value, where=where)
        for flag, value in flags.items()
    ]


def _follow_peer_variables(values: dict[str, Any]) -> None:
    """Applies the variables whose loss would open the server to all, or send a download to the wrong hub."""
    if not (values["api_key"] or values["key_file"]):
        values["api_key"] = os.environ.get("VLLM_API_KEY")
    if any(os.environ.get(f"{peer}_USE_MODELSCOPE", "").lower() in ("1", "true") for peer in ("VLLM", "SGLANG")):
        for name in ("model", "draft_model"):
            if values[name] and is_hub_name(values[name]):
                values[name] = MODELSCOPE + values[name].removeprefix(MODELSCOPE)
