"""Cuts a stream of text at the first stop string, and never lets a fragment of one through."""


class StopStrings:
    def __init__(self, stops: list[str]) -> None:
        self.matched: str | None = None
        self.held = ""  # the end of the text, while it could be the start of a stop string
        self._stops = stops

    def push(self, text: str) -> str:
        """The text that is now safe to send."""
        if not self._stops:
            return text
        text = self.held + text
        if found := [(at, len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, _, self.matched = min(found)
            self.held = ""
        else:
            starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            end = next(starts, len(text))
            self.held = text[end:]
        return text[:end]
