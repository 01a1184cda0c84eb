"""How a kind of layer learns what it needs to know of a step: where its cache lies, say, or which rows are real."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from kvrelay.engine.batch import Ints, Layout

Room = dict[str, int]  # the values that each table may have


class GraphSize(NamedTuple):
    rows: int
    spans: int
    tiles: int  # of 128 tokens or fewer, that the spans of several tokens may make; with 0, there are no such spans


class Plan(NamedTuple):
    tables: dict[str, Ints]  # they go to the device in one copy with all others
    loose: Any = None  # whatever else `enter` needs. With any, the step does not run in a CUDA graph.


class Planner:
    """One for all the layers of its kind, which ask it while they run."""

    padding: ClassVar[Mapping[str, int]] = {}  # what a table is filled up with, if not 0

    def rooms(self, size: GraphSize) -> list[Room]:
        """A graph is captured for each, with tables that are all padding. A step runs in the first that holds it."""
        return [{}]

    def plan(self, layout: Layout) -> Plan:
        return Plan({})

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        """Before the model runs or is captured. The tables are flat, and `pages` is `Layout.pages`."""

    def narrow(self) -> None:
        """From here on in this step, only each span's last row is computed."""

    def warm_up(self, most_rows: int) -> None:
        """Compiles whatever steps of padding do not."""
