import pytest

from kvrelay.protocol.commands import NO_EXPERTS, CommandResult
from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS


@pytest.mark.parametrize("path", EXPERT_RECORD_PATHS.values())
@pytest.mark.parametrize(
    ("error", "status", "complaint"),
    [(NO_EXPERTS, 400, "no experts"), ("it did not answer", 503, "d: it did not"), (None, 503, "no node")],
)
def test_what_cannot_be_recorded_is_explained(router, path, error, status, complaint, monkeypatch):
    async def command(_):
        return {node: CommandResult(0, error) for node in router.dispatcher.registry.nodes.values() if error}

    monkeypatch.setattr(router.node_rpc, "broadcast_command", command)
    answered, body = router.call(path)
    assert answered == status
    assert complaint in str(body)


def test_they_take_the_admin_key_alone(start_router, monkeypatch):
    async def no_nodes(_):
        return {}

    router = start_router(api_key="client", admin_key="admin")
    monkeypatch.setattr(router.node_rpc, "broadcast_command", no_nodes)
    for key, status in [("", 401), ("client", 401), ("admin", 503)]:
        router.headers = {"Authorization": f"Bearer {key}"}
        assert [router.call(path, body)[0] for path in EXPERT_RECORD_PATHS.values() for body in (None, {})] == [
            status
        ] * 6
