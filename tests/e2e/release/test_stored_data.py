"""What the first release stored still opens. Its own code wrote the files in `71d03c9/`, from a tiny model."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from kvrelay.protocol.desired_state import LoraAdapter, WeightsVersion
from kvrelay.sim.planner import CapacityPlan
from tests.support.bootstrap import Member, Replica
from tests.support.cluster import cluster, eventually, run_command
from tests.support.etcd import Etcd

STORED = Path(__file__).parent / "71d03c9"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def read(path):
    return json.loads(path.read_text())


def keys_in(value, prefix=""):
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in (prefix + key, *keys_in(item, f"{prefix}{key}."))}
    return {path for item in value for path in keys_in(item, prefix)} if isinstance(value, list) else set()


def test_a_sharded_save_gives_the_same_answer_and_its_disk_cache_hits(stored):
    answer = read(stored / "answer.json")
    with cluster(stored / "save", prefill=0, host_cache_tokens=8192, disk_cache=stored / "disk_cache") as client:
        reply = client.generate(answer["input_ids"], len(answer["output_ids"]))
        assert reply["output_ids"] == answer["output_ids"]
        assert reply["meta_info"]["cached_tokens"] == len(answer["input_ids"]) // 16 * 16 == 48
        eventually(lambda: client.total("storage_hit_tokens") == 48)


def test_bench_results_can_be_compared(stored):
    [load] = read(stored / "bench.json")["loads"]
    other = shutil.copy(stored / "bench.json", stored / "other.json")
    result = run_command("bench", compare=f"{stored / 'bench.json'},{other}")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"{load['output_tokens_per_s']:.2f}") == 2


def test_a_profile_is_planned_with_and_a_plan_keeps_its_fields(stored):
    old = read(stored / "plan.json")
    assert keys_in(old) <= keys_in(msgspec.to_builtins(msgspec.convert(old, CapacityPlan)))

    inputs = {"trace": stored / "trace.jsonl", "profile": stored / "profile.json", "gpus": 2, "prefill": 0}
    result = run_command("plan", **inputs, as_recorded=True, json=stored / "new.json")
    assert result.returncode == 0, result.stderr
    new = read(stored / "new.json")
    assert keys_in(old) <= keys_in(new)
    assert (new["profile"], new["lru_hit_rate"]) == (old["profile"], old["lru_hit_rate"])


def test_the_desired_state_in_etcd_is_read_whole(tmp_path):
    with Etcd(tmp_path) as etcd:
        for key, value in read(STORED / "etcd.json").items():
            etcd.call("kv/put", key=key.encode(), value=value.encode())
        with Replica(etcd=etcd.url).wait() as server, Member(server.url) as member:
            eventually(lambda: member.client.desired_state.version)
            state = member.client.desired_state
    assert state.adapters == {"sql": LoraAdapter("/adapters/sql", "a" * 32, pinned=True), "retired": None}
    assert state.weights == WeightsVersion("b" * 32, "step-100", "/saves/step-100")
    assert (state.model, state.sent, state.pause, state.released) == ("c" * 32, "d" * 32, "retract", {"kv_cache"})
