"""A third party's backend whose writes into the pool are garbled, between real nodes of two ranks each."""

import os

import pytest

from tests.support.cluster import cluster
from tests.support.models import fresh_prompt, greedy

GARBLING = """
from kvrelay.transfer.backends.local import LocalBackend
from kvrelay.transfer.layout import SLOT_BYTES

class Garbling(LocalBackend):
    def connect(self, endpoint):
        connection = super().connect(endpoint)
        write = connection.write
        connection.write = lambda ranges: write(ranges if ranges[0, 2] == SLOT_BYTES else ranges + (16, 0, -16))
        return connection
"""


@pytest.mark.long
def test_every_request_gets_the_right_answer_without_the_link(tiny, reference, tmp_path, monkeypatch):
    (tmp_path / "garbling.py").write_text(GARBLING)
    (info := tmp_path / "garbling-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: garbling\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kvrelay.transfer_backends]\ngarbling = garbling:Garbling\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with cluster(tiny, transfer="garbling", prefill_tp=2, decode_tp=2) as client:
        for _ in range(3):
            prompts = [fresh_prompt(50) for _ in range(4)]
            assert client.generate_at_once(prompts, 6) == [greedy(reference, prompt, 6) for prompt in prompts]
        assert client.total("kv_bytes_sent") > client.total("kv_bytes_received") == 0
        assert "this link loses or garbles writes" in client.up.output()
        client.assert_clean()
