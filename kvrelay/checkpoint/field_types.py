"""Numbers in a config that are checked when it is read."""

from typing import Annotated

from msgspec import Meta

PositiveInt = Annotated[int, Meta(gt=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
