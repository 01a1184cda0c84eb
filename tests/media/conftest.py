import pytest

from tests.media import models
from tests.media.rig import Rig, door_for


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return models.seeing(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def hearing(tmp_path_factory):
    return models.hearing(tmp_path_factory.mktemp("hearing"))


@pytest.fixture(scope="module")
def door(seeing):
    with door_for(seeing.folder) as door:
        yield door


@pytest.fixture(scope="module")
def ear(hearing):
    pytest.importorskip("av")
    with door_for(hearing.folder) as door:
        yield door


@pytest.fixture
def rig(seeing, door):
    return Rig(seeing, door)
