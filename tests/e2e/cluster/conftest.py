"""Clusters are slow to start, so tests share them, and each test must leave them clean."""

import pytest

from tests.support import models
from tests.support.cluster import cluster


@pytest.fixture(scope="session")
def reference():
    return models.random_model()


@pytest.fixture(scope="session")
def tiny(reference, tmp_path_factory):
    return models.save(reference, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def split_cluster(tiny):
    with cluster(tiny, step_tokens=40) as client:  # chunks that end in the middle of a page
        yield client


@pytest.fixture(scope="session")
def colocated_cluster(tiny):
    with cluster(tiny, step_tokens=40, prefill=0) as client:
        yield client


@pytest.fixture
def split(split_cluster):
    yield split_cluster
    split_cluster.assert_clean()
    split_cluster.assert_no_fallback()


@pytest.fixture
def colocated(colocated_cluster):
    yield colocated_cluster
    colocated_cluster.assert_clean()


@pytest.fixture(params=["split", "colocated"])
def either(request):
    return request.getfixturevalue(request.param)
