import logging

import pytest

from tests.support.router_harness import BODIES

ROUTES = BODIES | {"/v1/embeddings": {"input": "a"}, "/encode": {"text": "a"}}


def salts_sent(router, path, body):
    router.node.mode, before = "full", len(router.node.submits)
    assert router.call(path, body)[0] == 429
    return [submit.options.salt if submit.options else "" for submit in router.node.submits[before:]]


@pytest.mark.parametrize("path", ROUTES)
def test_each_pair_of_salt_and_key_is_a_tenant_of_its_own(router, path):
    def salt(pair):
        return salts_sent(router, path, ROUTES[path] | dict(zip(("cache_salt", "extra_key"), pair, strict=True)))[0]

    pairs = [(None, None), ("ab", None), (None, "ab"), ("a", "b"), ('a","b', ""), ("é" * 1024, "é" * 1024)]
    assert len({*map(salt, pairs)}) == len(pairs)
    assert (salt(("", "")), salt((["ab"], ""))) == ("", salt(("ab", None)))


def test_each_prompt_of_a_batch_can_have_its_own(router):
    first, none, again = salts_sent(router, "/generate", {"text": ["a"] * 3, "extra_key": ["x", None, "x"]})
    assert first == again != none == ""


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("name", ["cache_salt", "extra_key"])
def test_a_bad_one_is_named(router, path, name):
    for value in (7, "s" * 1025, ["a", "b"], [1]):
        status, reply = router.call(path, ROUTES[path] | {name: value})
        assert status == 400 and name in str(reply)


def test_no_log_or_dump_shows_one(start_router, caplog, tmp_path):
    caplog.set_level(logging.INFO)
    router = start_router(log_requests=True, log_requests_level=3, dump_requests_folder=str(tmp_path))
    for path, body in BODIES.items():
        router.post(path, body | {"cache_salt": "sesame", "extra_key": "sesame"})
    router.settle()
    router.observers.close()
    written = [str(vars(record)) for record in caplog.records] + [file.read_text() for file in tmp_path.iterdir()]
    assert sum("input_ids" in each for each in written) == 4
    assert not any(secret in each for each in written for secret in ("sesame", router.node.submits[0].options.salt))
