"""FP8 weights and KV across a hand-off."""

from tests.support.cluster import cluster
from tests.support.engine import logits_by_step

FP8 = {"quantization": "fp8", "kv_dtype": "fp8"}
PAGE_BYTES = 16 * 2 * 2 * 2 * 16  # tokens, layers, key and value, KV heads, head size


def test_the_split_answer_is_that_of_one_engine_and_a_value_travels_as_one_byte(tiny):
    prompt = list(range(3, 73))
    with cluster(tiny, kv_checksum=True, **FP8) as split:
        answer = split.generate(prompt, 20)["output_ids"]
        split.assert_no_fallback()
        decode = split.nodes()["decode-0"]
    assert decode["kv_bytes_received"] == 5 * PAGE_BYTES
    assert decode["fingerprint"]["kv_dtype"] == "float32 with fp8 weights and KV"

    steps = [[(0, 0, 70)]] + [[(0, end - 1, end)] for end in range(71, 90)]
    assert answer == logits_by_step(tiny, "float32", [prompt + answer], steps, **FP8).argmax(1).tolist()
