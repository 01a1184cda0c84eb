"""The options that constrain an answer, and the grammar that each stands for."""

from msgspec import Struct

from kvrelay.protocol.extras import Grammar


class Constraints(Struct, kw_only=True):
    """Every generating route takes these."""

    def grammar(self) -> Grammar | None:
        return None
