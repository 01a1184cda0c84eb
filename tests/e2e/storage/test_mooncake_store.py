"""Two prefill nodes that share a real Mooncake Store, and send their KV through Mooncake's transfer engine."""

import psutil

from tests.support import models
from tests.support.cluster import cluster, eventually
from tests.support.models import fresh_prompt, greedy
from tests.support.mooncake_master import Master, has_ended, mooncake_master

PAGES, REST = 60, 5  # of each prompt
TOKENS = PAGES * 16 + REST


def test_a_prompt_is_computed_once_by_the_cluster_and_again_only_when_the_master_has_gone(tmp_path):
    reference = models.random_model()
    flags = {"prefill": 2, "pairing": "round_robin", "transfer": "mooncake", "host_cache_tokens": 8192}
    flags |= {"mooncake_store": Master.address, "mooncake_store_gib": 1 / 16}
    flags |= {"no_kv_fetch": True}  # or the decode node would supply what the store cannot
    with mooncake_master() as master, cluster(models.save(reference, tmp_path), **flags) as client:

        def ask(prompt, computed, fetched):
            """`computed` and `fetched` are each prefill node's tokens so far, in ascending order."""

            def counts(counter):
                return sorted(node[counter] for node in client.nodes().values() if node["role"] == "prefill")

            assert client.generate(prompt, 12)["output_ids"] == greedy(reference, prompt, 12)
            eventually(lambda: sum(counts("prompt_tokens_computed")) >= sum(computed))
            assert (counts("prompt_tokens_computed"), counts("storage_hit_tokens")) == (computed, fetched)

        first, second = fresh_prompt(TOKENS), fresh_prompt(TOKENS)
        ask(first, [0, TOKENS], [0, 0])
        eventually(lambda: master.pages() >= PAGES)
        ask(first, [REST, TOKENS], [0, TOKENS - REST])

        stored = master.pages()
        ask(second, [REST, 2 * TOKENS], [0, TOKENS - REST])
        eventually(lambda: master.pages() >= stored + PAGES)
        master.kill()
        ask(second, [REST + TOKENS, 2 * TOKENS], [0, TOKENS - REST])
        client.assert_clean()
        client.assert_no_fallback()

        descendants = psutil.Process(client.up.process.pid).children(recursive=True)
        client.up.process.terminate()
        assert client.up.process.wait(60) == 0
        eventually(lambda: all(map(has_ended, descendants)))
