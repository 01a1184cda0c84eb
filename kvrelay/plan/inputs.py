"""Reads a trace and a profile, and refuses what could not be simulated."""

from pathlib import Path

from msgspec.structs import replace

from kvrelay.bench.datasets import read_trace
from kvrelay.bench.results import read_results
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.profile import Link, Profile
from kvrelay.sim.trace import Request

DEFAULT_PROFILE = Path(__file__).with_name("h100-llama-8b.json")
_LONGEST_HOURS = 24  # idle nodes take time to simulate too
_USUAL_LINK = Link(1, write_seconds=0.0005, bands=8)


def trace_in(path: Path) -> list[Request]:
    trace = read_trace(path)
    if not trace[-1].at:
        raise StartupError(f"all requests in {path} have one timestamp, so it has no rate")
    if trace[-1].at > _LONGEST_HOURS * 3600:
        raise StartupError(f"{path} spans more than {_LONGEST_HOURS} hours; its timestamps should be in ms")
    return trace


def profile_in(path: Path | None, link_speed: float | None, is_split: bool) -> Profile:
    if not (profile := read_results(path or DEFAULT_PROFILE).profile):
        raise StartupError(f"{path} has no profile; `kvrelay bench --workloads steps --json FILE` measures one")
    if link_speed:
        return replace(profile, link=replace(profile.link or _USUAL_LINK, bytes_per_second=1e9 * link_speed))
    if is_split and not profile.link:
        raise StartupError("the profile was measured with --prefill 0, so give --link-speed")
    return profile
