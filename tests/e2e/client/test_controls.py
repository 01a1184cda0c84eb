"""The engine's admin methods that change no weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvrelay import ControlError, RequestError
from kvrelay.client.engine import PROFILE_FIELDS
from kvrelay.router.admin.tuning import StartProfileRequest
from tests.e2e.client.helpers import assert_serves, params, states


def test_a_pause_aborts_and_holds_new_requests(engine, reference):
    stream = engine.generate("a", params(2000), stream=True)
    next(stream)
    engine.pause_generation()
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(assert_serves, engine, reference, "default")
        try:
            assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
            assert (states(engine), held.done()) == ({"paused"}, False)
        finally:
            engine.continue_generation()
        held.result()


@pytest.mark.long
def test_memory_is_released_and_resumed_by_tag(engine, reference):
    engine.release_memory_occupation()
    engine.resume_memory_occupation(["weights", "cuda_graph"])
    assert [node["released"] for node in engine.get_cluster()["nodes"]] == [["kv_cache"]] * 2
    with pytest.raises(RequestError) as caught:
        engine.generate("a")
    assert caught.value.status == 503
    engine.resume_memory_occupation(tags=["kv_cache"])
    assert_serves(engine, reference, "default")
    with pytest.raises(ControlError, match="'cache'"):
        engine.release_memory_occupation(["cache"])


def test_a_checkpoint_is_prepared_and_restored_by_any_engine(engine, joined, reference):
    assert engine.checkpoint_state()["state"] == "running"
    assert engine.checkpoint_prepare("retract")["state"] == joined.checkpoint_state()["state"] == "prepared"
    assert joined.checkpoint_restore()["state"] == "running"
    assert_serves(engine, reference, "default")
    with pytest.raises(ControlError, match="`mode`"):
        engine.checkpoint_prepare("in_place")


@pytest.mark.long
def test_a_profile_is_written(engine, tmp_path):
    assert set(StartProfileRequest.__struct_fields__) == PROFILE_FIELDS
    with pytest.raises(RequestError, match="`steps`"):
        engine.start_profile(steps=1)
    engine.start_profile(output_dir=tmp_path, num_steps=2, activities=["CPU"])
    engine.generate("a b", params(4))
    files = [Path(file) for node in engine.stop_profile()["nodes"] for file in node["files"]]
    assert sorted(files) == sorted(tmp_path.iterdir())
    assert len(files) == 2


def test_nodes_are_adjusted(engine):
    assert engine.set_internal_state({"reserved_decode_tokens": 256}) == [True, True]
    with pytest.raises(ControlError, match="`page_size` cannot be set"):
        engine.set_internal_state({"page_size": 1})
    for reply in (engine.slow_down(0.001), engine.slow_down(None), engine.freeze_gc()):
        assert [node["success"] for node in reply["nodes"]] == [True, True]


def test_saved_weights_can_be_served(engine, trained, tiny, tmp_path):
    engine.update_weights_from_tensor(trained.named_parameters())
    engine.save_sharded_model(tmp_path / "here", pattern=None, max_size=200_000)
    engine.save_remote_model(f"file://{tmp_path}/there")
    assert len([*tmp_path.glob("here/*/*.safetensors")]) > 1
    for place in ("here", "there"):
        engine.update_weights_from_disk(tiny)
        engine.update_weights_from_disk(tmp_path / place, weight_version=place)
        assert_serves(engine, trained, place)


def test_a_method_that_is_not_registered_fails_on_each_node(engine):
    with pytest.raises(ControlError, match="nonesuch") as caught:
        engine.collective_rpc("nonesuch", x=1)
    assert [(node["id"], node["success"]) for node in caught.value.nodes] == [("decode-0", False), ("prefill-0", False)]
