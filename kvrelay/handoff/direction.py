"""The two directions in which KV is handed off."""

from enum import Enum


class Direction(Enum):
    """Each value has the part that the writer plays for the sequence, and that of the receiver."""

    PROMPT = "prefill", "decode"  # a prompt's KV, as it is computed
    FETCH = "decode", "prefill"  # before that, a cached prefix of the prompt

    def explain(self, reason: str) -> str:
        """Fills in `{writer}` and `{receiver}`."""
        writer, receiver = self.value
        return reason.format(writer=f"the {writer} node", receiver=f"the {receiver} node")
