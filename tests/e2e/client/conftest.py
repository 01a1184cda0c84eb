"""One cluster serves most of the engine's tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay import Engine
from tests.e2e.client.helpers import MARK, SMALL, await_idle, marked, marked_environment
from tests.support import models
from tests.support.cluster import eventually


@pytest.fixture(scope="session")
def reference():
    return models.random_model(tie_word_embeddings=True)


@pytest.fixture(scope="session")
def tiny(reference, tmp_path_factory):
    return models.save(reference, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def started(tiny):
    """It takes 32 sequences. Its thread ends at once, as a notebook's may."""
    flags = SMALL | {"max_sequences": 16, "max_queued": 16, "max_loras": 2, "api_key": "client", "admin_key": "admin"}
    environment = marked_environment()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setenv(MARK, environment[MARK])
        engine = thread.submit(Engine, model_path=tiny, prefill=1, **flags).result()
    with engine:
        assert len(marked(environment)) >= 5
        yield engine
    eventually(lambda: not marked(environment))


@pytest.fixture
def engine(started):
    started.slow_down(0.003)  # so that an answer of 2,000 tokens is still running when a test pauses or aborts it
    yield started
    await_idle(started)
    nodes = {node["id"]: node for node in started.get_cluster()["nodes"]}
    assert [node["state"] for node in nodes.values()] == ["ready", "ready"]
    assert nodes["decode-0"]["fallbacks"] == 0


@pytest.fixture
def joined(engine):
    with Engine(url=engine.url, api_key="client", admin_key="admin") as other:
        yield other


@pytest.fixture
def trained(engine, tiny):
    """Other weights for the same config. Afterwards the cluster gets its own back."""
    yield models.random_model(seed=1, tie_word_embeddings=True)
    engine.update_weights_from_disk(tiny, weight_version="default")
