import pytest

from tests.integration.media.harness import MediaHarness, router_for
from tests.support import media_models


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return media_models.vision_model(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def audio_lm(tmp_path_factory):
    return media_models.audio_model(tmp_path_factory.mktemp("audio_lm"))


@pytest.fixture(scope="module")
def router(vlm):
    with router_for(vlm.folder) as router:
        yield router


@pytest.fixture(scope="module")
def audio_router(audio_lm):
    pytest.importorskip("av")
    with router_for(audio_lm.folder) as router:
        yield router


@pytest.fixture
def harness(vlm, router):
    return MediaHarness(vlm, router)
