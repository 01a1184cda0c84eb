import pytest

from tests.support.adapters import model_with_adapters


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return model_with_adapters(tmp_path_factory.mktemp("lora"))
