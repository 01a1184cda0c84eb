import pytest

from tests.e2e.deploy.control_plane import control_plane
from tests.support import models


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture(scope="package")
def weights():
    return {"old": models.random_model(seed=0), "new": models.random_model(seed=1)}


@pytest.fixture(scope="package")
def trial(weights, tmp_path_factory):
    """Values that turn the CPU example into a quick one, on a volume with both sets of weights."""
    volume = tmp_path_factory.mktemp("models")
    for name, model in weights.items():
        models.save(model, volume / name)
    return {
        "model.name": "/models/old",
        "model.servedName": "tiny",
        "model.volume.hostPath.path": str(volume),
        "minReadySeconds": 2,
        "router.pauseSeconds": 4,
    }
