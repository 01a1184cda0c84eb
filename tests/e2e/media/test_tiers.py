"""Images and adapters keep their own pages in the lower tiers, and over each transfer backend."""

import pytest
from PIL import Image

from tests.support.adapters import random_adapter
from tests.support.cluster import cluster, eventually, generate_body
from tests.support.hosts import private_network
from tests.support.media_files import to_base64

PROMPT = "look at <image> and say"
RED, BLUE = (Image.new("RGB", (50, 30), colour) for colour in ("red", "blue"))


@pytest.fixture(scope="module")
def tuned(vlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    model = random_adapter(vlm.model, folder, target_modules=r".*text_model.*\.(q|v|down)_proj", lora_alpha=32)
    return vlm._replace(folder=folder, model=model)


def ask_each(client, vlm, tuned):
    """Returns the cached tokens."""
    cached, answers = [], set()
    for image, reference, name in [(RED, vlm, None), (BLUE, vlm, None), (RED, tuned, "tuned")]:
        result = client.post(
            "/generate", generate_body(PROMPT, 8) | {"image_data": to_base64(image), "lora_path": name}
        )
        assert result["output_ids"] == reference.greedy(vlm.inputs(PROMPT, images=[image]), 8)
        cached.append(result["meta_info"]["cached_tokens"])
        answers.add(tuple(result["output_ids"]))
    assert len(answers) == 3
    return cached


@pytest.mark.long
def test_an_image_or_adapters_pages_come_back_from_host_memory_and_from_the_disk(vlm, tuned, tmp_path):
    flags = {"lora": f"tuned={tuned.folder}", "disk_cache": tmp_path, "host_cache_tokens": 1024}
    with cluster(vlm.folder, kv_tokens=160, reserved_decode_tokens=0, **flags) as client:
        assert [ask_each(client, vlm, tuned) for _ in range(2)] == [[0] * 3, [128] * 3]
        assert client.total("host_hit_tokens") >= 3 * 96
        eventually(lambda: len([*tmp_path.rglob("*.kvpage")]) >= 3 * 8)
        client.assert_clean()
    with cluster(vlm.folder, prefill=0, **flags) as client:
        assert ask_each(client, vlm, tuned) == [128] * 3
        client.open("/flush_cache", b"").close()
        ask_each(client, vlm, tuned)


@pytest.mark.long
@pytest.mark.parametrize("transfer", ["mooncake", "nixl"])
def test_an_image_or_adapters_pages_cross_each_backend(vlm, tuned, transfer):
    with private_network(), cluster(vlm.folder, lora=f"tuned={tuned.folder}", transfer=transfer) as client:
        assert ask_each(client, vlm, tuned) == [0] * 3
        assert client.total("kv_bytes_received")
        client.assert_no_fallback()
