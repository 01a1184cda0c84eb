import pytest

from kvrelay.protocol.commands import Done
from kvrelay.protocol.experts import NO_EXPERTS
from kvrelay.router.api.expert_routes import PATHS


@pytest.mark.parametrize("path", PATHS.values())
@pytest.mark.parametrize(
    ("error", "status", "complaint"),
    [(NO_EXPERTS, 400, "no experts"), ("it did not answer", 503, "d: it did not"), (None, 503, "no node")],
)
def test_what_cannot_be_recorded_is_explained(door, path, error, status, complaint, monkeypatch):
    async def command(_):
        return {node: Done(0, error) for node in door.dispatcher.roster.nodes.values() if error}

    monkeypatch.setattr(door.desks, "command", command)
    answered, body = door.call(path)
    assert answered == status
    assert complaint in str(body)


def test_they_take_the_admin_key_alone(open_door, monkeypatch):
    async def no_nodes(_):
        return {}

    door = open_door(api_key="client", admin_key="admin")
    monkeypatch.setattr(door.desks, "command", no_nodes)
    for key, status in [("", 401), ("client", 401), ("admin", 503)]:
        door.headers = {"Authorization": f"Bearer {key}"}
        assert [door.call(path, body)[0] for path in PATHS.values() for body in (None, {})] == [status] * 6
