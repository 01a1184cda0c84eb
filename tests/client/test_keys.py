from kvrelay import Engine
from kvrelay.router.text.tokenizer import Tokenizer
from tests.router.api.door import Door


def test_the_api_key_alone_opens_the_admin_routes(tiny):
    with Door(Tokenizer(tiny), api_key="client").running() as door, Engine(url=door.url, api_key="client") as engine:
        assert [node["id"] for node in engine.get_cluster()["nodes"]] == ["d"]
