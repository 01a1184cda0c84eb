import pytest

from tests.support import media_models


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return media_models.vision_model(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def audio_lm(tmp_path_factory):
    return media_models.audio_model(tmp_path_factory.mktemp("audio_lm"))
