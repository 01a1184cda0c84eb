"""YAML files that operators write, read so that each error can name its line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from kvrelay.protocol.errors import StartupError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16

_NULL = "tag:yaml.org,2002:null"
_LOOKALIKES = {"\t": "a tab", "\xa0": "a no-break space", "```": "a Markdown fence"}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class YamlFile:
    """A file's tree of nodes. A scalar keeps the text that was typed, so `0123` and `no` can be names.

    `root` is None for a file without content. Aliases are refused, as a few lines of them can stand for gigabytes.
    """

    def __init__(self, path: str | Path, flag: str) -> None:
        """`flag` is the one that named the file."""
        self._name = f"{flag} {path}"
        text = self._read(Path(path).expanduser())
        try:
            self._check_structure(text)
            self.root: Node | None = yaml.compose(text, _Loader)
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            lines = text.rstrip().split("\n")  # what is left open is only noticed after the last
            line = min(len(lines) - 1, error.problem_mark.line if error.problem_mark else 0)
            for suspect in (line, max(0, line - 1)):  # a name without its colon is noticed on the next line
                if found := next((name for mark, name in _LOOKALIKES.items() if mark in lines[suspect]), None):
                    raise self._error(suspect, f"{cause}; the line has {found}") from None
            raise self._error(line, cause) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, text.index(chr(error.character)))
            raise self._error(line, "it has a control character") from None

    def where(self, node: Node) -> str:
        """The file and the node's line, to begin a message with."""
        return self._place(node.start_mark.line)

    def error(self, node: Node, cause: str) -> StartupError:
        return self._error(node.start_mark.line, cause)

    def entries(self, node: Node | None, expected: str) -> Iterator[tuple[ScalarNode, Node]]:
        """The keys and values of a mapping, of which null has none. `expected` describes it, for the error."""
        if node is None or is_null(node):
            return
        if not isinstance(node, MappingNode):
            raise self.error(node, f"expected {expected}")
        seen = set()
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self.error(key, f"expected {expected}")
            if key.value in seen:
                raise self.error(key, f"{key.value[:80]!r} is given twice")
            seen.add(key.value)
            yield key, value

    def value(self, node: Node) -> Any:
        """The node as Python's numbers, strings, lists and dicts."""
        try:
            return yaml.constructor.SafeConstructor().construct_document(node)
        except (yaml.YAMLError, ValueError, KeyError):
            raise self.error(node, "this value is not plain data") from None

    def _read(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise StartupError(f"cannot read {self._name}: {error.strerror}") from error
        if len(data) > MAX_BYTES:
            raise StartupError(f"{self._name} is larger than {MAX_BYTES // 2**20} MiB")
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._error(error.object.count(b"\n", 0, error.start), "it is not UTF-8") from None

    def _check_structure(self, text: str) -> None:
        """Goes by the parser's events, as building the tree recurses."""
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self._error(event.start_mark.line, f"it is nested more than {MAX_DEPTH} deep")
            if isinstance(event, yaml.AliasEvent):
                raise self._error(event.start_mark.line, "aliases are not supported; quote text that begins with *")

    def _place(self, line: int) -> str:
        return f"{self._name}, line {line + 1}"

    def _error(self, line: int, cause: str) -> StartupError:
        return StartupError(f"{self._place(line)}: {cause}")


def is_null(node: Node) -> bool:
    return bool(node.tag == _NULL)


def is_blank(node: Node) -> bool:
    """Whether a value is missing, as when a template's variable is unset, or the value begins with #."""
    return is_null(node) and not node.value


def items_of(node: Node) -> list[Node]:
    """The items of a list. Any other node is a list of one."""
    return list(node.value) if isinstance(node, SequenceNode) else [node]
