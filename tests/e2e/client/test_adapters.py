"""Adapters, against `peft`."""

import asyncio
from pathlib import Path

import pytest
from peft import get_peft_model_state_dict

from kvrelay import ControlError, RequestError
from tests.e2e.client.helpers import params
from tests.support.adapters import random_adapter
from tests.support.models import fresh_prompt, greedy


def test_an_adapter_is_loaded_from_a_folder_and_unloaded(engine, reference, tmp_path):
    adapted, prompt = random_adapter(reference, tmp_path), fresh_prompt(20)
    assert asyncio.run(engine.async_load_lora_adapter("poet", tmp_path))["success"]
    results = engine.generate(None, params(6), [prompt, prompt], lora_path=["poet", None])
    assert [each["output_ids"] for each in results] == [greedy(adapted, prompt, 6), greedy(reference, prompt, 6)]
    asyncio.run(engine.async_unload_lora_adapter("poet"))
    with pytest.raises(RequestError, match="poet"):
        engine.generate("a", lora_path="poet")


def test_an_adapter_from_tensors_has_a_folder_for_as_long_as_it_is_loaded(joined, reference, tmp_path, monkeypatch):
    adapted, prompt = random_adapter(reference, tmp_path / "saved", seed=2), fresh_prompt(20)
    tensors, config = get_peft_model_state_dict(adapted), adapted.peft_config["default"].to_dict()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(ControlError, match="shape") as caught:
        joined.load_lora_adapter_from_tensors("poet", tensors, config | {"r": 2})
    assert {node["id"]: node["success"] for node in caught.value.nodes} == {"decode-0": False, "prefill-0": False}

    loaded = joined.load_lora_adapter_from_tensors("poet", tensors, config)["loaded_adapters"]
    assert [*tmp_path.glob("kvrelay-*")] == [Path(loaded["poet"]["lora_path"])]
    answer = joined.generate(None, params(6), prompt, lora_path="poet")["output_ids"]
    assert answer == greedy(adapted, prompt, 6) != greedy(reference, prompt, 6)
    joined.unload_lora_adapter("poet")
    assert not [*tmp_path.glob("kvrelay-*")]
