"""How a kind of layer learns what it needs to know of a step: where its cache lies, say, or which rows are real."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from kvrelay.engine.batch import Ints, Layout

Room = dict[str, int]  # the most values that each table may have, by its name


class GraphSize(NamedTuple):
    """The largest batch that a CUDA graph is captured for."""

    rows: int
    spans: int
    tiles: int  # prefill tiles, of up to 128 tokens of one span each; 0 for a graph that only decodes


class Plan(NamedTuple):
    """What one builder has made for one step."""

    tables: dict[str, Ints]  # uploaded in one copy with those of all other builders
    loose: Any = None  # anything else that `bind` needs. If it is set, the step cannot run in a CUDA graph.


class Planner:
    """Builds the per-step metadata of one kind of layer: the slot mapping and page tables of attention, for example.

    All layers of that kind share one builder, and read the step's metadata from it while they run.
    """

    padding: ClassVar[Mapping[str, int]] = {}  # the value that pads each table, if not 0

    def rooms(self, size: GraphSize) -> list[Room]:
        """A CUDA graph is captured for each capacity, with all tables padding. A step runs in the first that fits."""
        return [{}]

    def plan(self, layout: Layout) -> Plan:
        """Computes the step's tables, on the host."""
        return Plan({})

    def enter(self, tables: dict[str, Tensor], pages: Tensor, loose: Any) -> None:
        """Takes the uploaded tables, which are flat, and the page tables, before the model runs or is captured."""

    def narrow(self) -> None:
        """Notes that for the rest of this step only the last row of each span is computed."""

    def warm_up(self, most_rows: int) -> None:
        """Compiles the kernels that steps of padding do not reach."""
