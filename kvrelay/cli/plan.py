"""`kvrelay plan`"""

from pathlib import Path

from kvrelay.settings import flag


def plan(check: Path = flag(None, "x")) -> None:
    """Simulate."""
    from kvrelay.plan import check as checking

    checking.show(checking.differences(check))
