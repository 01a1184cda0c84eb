"""What a run found, and its JSON file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay import __version__
from kvrelay.bench.settings import Targets
from kvrelay.bench.summary import Summary, goodput
from kvrelay.checkpoint.files import read_json
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.profile import Profile
from kvrelay.sim.trace import Request

FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning


class Figure(Struct):
    """What one named workload measured."""

    name: str
    unit: str
    runs: dict[str, list[float]]  # by engine: kvrelay, then what it is compared with
    limit: float | None = None


class Results(Struct):
    """Everything that a benchmark run found. This is the format of the `--json` file."""

    targets: Targets
    format_version: int = FORMAT_VERSION
    kvrelay_version: str = __version__
    setup: dict[str, Any] = {}  # the flags, and what is known of the machine and the cluster
    figures: list[Figure] = []
    loads: list[Summary] = []
    profile: Profile | None = None  # from the `steps` workload
    trace: list[Request] = []  # what the `simulator` workload sent; its summary is the last of `loads`
    interrupted: bool = False  # a sweep lacks its last points

    def judge(self, targets: Targets) -> None:
        """Recomputes goodput for other SLO targets."""
        self.targets = targets
        for load in self.loads:
            load.goodput = goodput(load.outcomes, load.seconds, targets)


def write_json(value: object, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=1) + b"\n")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error}") from error


class _Versioned(Struct):
    format_version: int


def read_results(path: Path) -> Results:
    if (version := read_json(path, _Versioned).format_version) != FORMAT_VERSION:
        raise StartupError(f"{path} has format version {version}; this kvrelay reads {FORMAT_VERSION}")
    return read_json(path, Results)


def side_by_side(paths: list[Path], changes: dict[str, float]) -> dict[str, Results]:
    """Saved results by name, with goodput under common targets: those of the first file, with `changes` applied."""
    distinct = len({path.stem for path in paths}) == len(paths)
    runs = {path.stem if distinct else str(path): read_results(path) for path in paths}
    for name, results in runs.items():
        if not (results.figures or results.loads):
            raise StartupError(f"{name} has nothing to compare; a profile is for `kvrelay plan --profile`")
    targets = replace(next(iter(runs.values())).targets, **changes)
    for results in runs.values():
        results.judge(targets)
    return runs
