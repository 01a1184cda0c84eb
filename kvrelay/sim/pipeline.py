"""The stages of a simulated node, through which its steps pass one behind the other."""

from math import inf

from kvrelay.bench.profile import DeviceProfile


class TimedPipeline:
    """Each stage takes an equal share of a step's time, and sends its activations while it computes the next step."""

    def __init__(self, stages: int, profile: DeviceProfile) -> None:
        self._free_at = [-inf] * stages
        self._send_seconds = profile.activation_bytes / profile.link.bytes_per_second if profile.link else 0.0  # a row

    def launch(self, now: float, rows: int, seconds: float) -> list[tuple[float, float]]:
        """When each stage begins and ends a step that one device with all layers would take `seconds` for."""
        times, arrival = [], now
        for stage, free_at in enumerate(self._free_at):
            start = max(arrival, free_at)
            self._free_at[stage] = end = start + seconds / len(self._free_at)
            times.append((start, end))
            arrival = end + rows * self._send_seconds
        return times
