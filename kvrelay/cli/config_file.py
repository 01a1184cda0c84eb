"""`--config FILE`: flags in a YAML file, each under its name without the leading dashes."""

import json
from dataclasses import dataclass

from yaml import Node, ScalarNode

from kvrelay.protocol.errors import StartupError
from kvrelay.yaml_file import YamlFile, is_blank, is_null, items_of


@dataclass(frozen=True, slots=True, kw_only=True)
class Argument:
    """A flag as it was given, on the command line or in a file."""

    flag: str  # with its dashes
    values: list[str]  # as text; a switch on the command line has none
    where: str = ""  # the file and line

    def error(self, cause: str) -> StartupError:
        return StartupError(f"{self.where}: {cause}" if self.where else cause)


def read_config(path: str) -> list[Argument]:
    """A name may have underscores, as `Engine`'s keywords do. One with the value `null` is left out."""
    file, arguments = YamlFile(path, "--config"), []
    for key, value in file.entries(file.root, "flags with their values, as in `port: 8000`"):
        if is_blank(value):  # a blank `api-key` must not open the server
            raise file.error(key, "this flag has no value; write null for its default, and quote text that has a #")
        if not is_null(value):
            values = [_text(file, item) for item in items_of(value)]
            arguments.append(Argument(flag=f"--{key.value.replace('_', '-')}", values=values, where=file.where(key)))
    return arguments


def _text(file: YamlFile, node: Node) -> str:
    """What would be typed on the command line, where a mapping is JSON."""
    if isinstance(node, ScalarNode):
        return str(node.value)
    try:
        return json.dumps(file.value(node))
    except TypeError:
        raise file.error(node, "this value cannot be written as JSON") from None
