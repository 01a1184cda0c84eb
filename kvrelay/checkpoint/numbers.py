"""The ranges that numbers in a config are held to."""

from typing import Annotated

from msgspec import Meta

Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]
