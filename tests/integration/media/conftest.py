import pytest

from tests.integration.media.harness import MediaHarness, router_for
from tests.support import media_models


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return media_models.vision_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def hearing(tmp_path_factory):
    return media_models.audio_model(tmp_path_factory.mktemp("hearing"))


@pytest.fixture(scope="module")
def router(seeing):
    with router_for(seeing.folder) as router:
        yield router


@pytest.fixture(scope="module")
def ear(hearing):
    pytest.importorskip("av")
    with router_for(hearing.folder) as router:
        yield router


@pytest.fixture
def rig(seeing, router):
    return MediaHarness(seeing, router)
