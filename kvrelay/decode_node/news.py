"""Tells routers what their sequences have gained."""

from collections import Counter, defaultdict

from kvrelay.decode_node.job import Job
from kvrelay.decode_node.quarantine import Refusal
from kvrelay.protocol.events import Send
from kvrelay.protocol.figures import Guesses
from kvrelay.protocol.messages import Timing, Update, Updates

_MAX_AUX_BYTES = 2**22  # in a message, beyond which the next update starts another


class News:
    """Collects one step's updates into messages: as a rule, one for each router."""

    def __init__(self) -> None:
        self.tokens, self.guesses = 0, Guesses()
        self.refusals: list[Refusal] = []
        self._messages: defaultdict[str, list[list[Update]]] = defaultdict(lambda: [[]])
        self._bytes = Counter[str]()

    def add(self, job: Job, handed_off: Timing | None, now: float) -> bool:
        """Adds a sequence's new tokens, and returns whether there was anything to send."""
        sequence, timing, details = job.sequence, None, None
        if sequence.error:
            self.refusals.append((sequence, sequence.error, 400 if sequence.is_hopeless else 502))
            return False
        if not ((tokens := sequence.tokens[job.reported :]) or sequence.finish):
            return False
        if job.reported == sequence.prompt_length:
            start = sequence.reserved_at
            timing = handed_off or Timing(start - job.arrived, 0, now - start, 0, handed_off=False)
        job.reported += len(tokens)
        self.tokens += len(tokens)
        messages = self._messages[sequence.client]
        if sequence.extras and (details := sequence.take_details()):
            if self._bytes[sequence.client] > _MAX_AUX_BYTES:
                messages.append([])
                del self._bytes[sequence.client]
            self._bytes[sequence.client] += len(details.prompt) + len(details.states)
        if guesses := sequence.guess_counts:
            sequence.guess_counts = None
            self.guesses.add(guesses)
        about = sequence.cached_tokens, sequence.finish, timing, details, guesses
        messages[-1].append(Update(sequence.room, tokens, *about))
        return True

    def sends(self) -> list[Send]:
        return [Send(router, Updates(each)) for router, messages in self._messages.items() for each in messages]
