from kvrelay import Engine
from kvrelay.router.tokenizer import Tokenizer
from tests.support.router_harness import RouterHarness


def test_the_api_key_alone_opens_the_admin_routes(tiny):
    with (
        RouterHarness(Tokenizer(tiny), api_key="client").running() as router,
        Engine(url=router.url, api_key="client") as engine,
    ):
        assert [node["id"] for node in engine.get_cluster()["nodes"]] == ["d"]
