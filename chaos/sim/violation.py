"""The exception for a broken invariant."""


class Violation(Exception):
    """One of the invariants in docs/internals/architecture.md does not hold."""

    def __init__(self, invariant: int, what: str) -> None:
        super().__init__(f"invariant {invariant}: {what}")
        self.invariant = invariant
