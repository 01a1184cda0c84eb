"""The simulator: that the real logic passes it, that it can fail, and that a seed replays."""

import logging
import os
import subprocess
import sys
from itertools import chain

import pytest

from chaos.sim.planted import BUGS, planted
from chaos.sim.scenario import run_seed
from chaos.sim.violation import Violation

# Seeds that find the bugs which the first few do not. They only save time: if one stops working, the others are tried.
LIKELY_SEEDS = {
    "ban-for-ever": [54],
    "endless-queue": [60],
    "short-window": [36],
    "stale-state": [38],
    "kept-state": [38],
    "any-weights": [11],
    "moved-to-other-weights": [31],
    "timeout-as-proof": [7],
    "freed-under-a-step": [2],
    "unmoved-step": [19],  # needed, as in an earlier seed it breaks another invariant first
}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR)


def simulate(*arguments, hash_seed="random"):
    command, environment = [sys.executable, "-m", "chaos.sim", *arguments], os.environ | {"PYTHONHASHSEED": hash_seed}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seeds", [40, pytest.param(10_000, marks=pytest.mark.long)])
def test_every_invariant_holds(seeds):
    result = simulate(f"--seeds={seeds}")
    print(result.stdout, result.stderr)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, f"{seeds:,} of {seeds:,} seeds passed")
    for happening in (
        "moves",
        "retractions",
        "restarts for quarantine",
        "requests: 429",
        "messages lost",
        "passed a batch",
        "tokens from host memory",
        "chunks cut",
        "changes of role",
        "conversations moved",
        "conversations that failed to move",
    ):
        assert happening in result.stdout


def test_a_cluster_recovers_once_writes_stop_timing_out():
    """In this seed a decode node has room for one recurrent state, so each timeout stops it until it restarts."""
    tally = run_seed(5028)
    assert tally["requests: answered"] and not tally["requests: 503"]


def test_a_backlog_that_shrinks_slowly_is_no_hang():
    """In this seed the decode node has one slot, and each write takes 1.5 s."""
    assert run_seed(41883)["requests: answered"]


def test_a_short_request_passes_a_batch_whose_decodes_fill_every_step():
    """In this seed the decode node has seven slots, and steps of three tokens."""
    assert run_seed(41056)["short requests that passed a batch"]


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(name):
    with planted(name), pytest.raises(Violation) as found:
        for seed in chain(LIKELY_SEEDS.get(name, ()), range(200)):
            run_seed(seed)
    assert found.value.invariant == BUGS[name].invariant


def test_a_failing_seed_is_named_and_replays_exactly():
    result = simulate("--seeds=6", "--plant=lease-as-proof")
    seed, _, violation = result.stdout.splitlines()[0].removeprefix("seed ").partition(": ")
    assert (result.returncode, "invariant 3" in violation) == (1, True)

    one, other = (simulate(f"--replay={seed}", "--plant=lease-as-proof", hash_seed=each) for each in "12")
    assert one.stdout == other.stdout and "FAULT" in one.stdout
    assert one.stderr.strip().rpartition("invariant 3")[2] in violation
