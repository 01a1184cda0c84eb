"""The description is held to the router that serves it."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from tests.support.paths import ROOT
from tests.support.router_harness import BODIES

GOOD = [
    *BODIES.items(),
    ("/generate", {"input_ids": [[1], [2]], "stream": None, "sampling_params": {"top_k": 2, "logit_bias": {"1": 1}}}),
    ("/v1/completions", {"prompt": [1, 2], "max_tokens": 2.0, "stop": None, "unknown": 1}),
    ("/tokenize", BODIES["/v1/chat/completions"]),
    ("/detokenize", {"tokens": [[1]]}),
    ("/open_session", {"capacity_of_str_len": 1, "session_id": None}),
    ("/abort_request", {"rid": "a"}),
]
BAD = [
    ("/generate", {"input_ids": "a"}),
    ("/generate", {"input_embeds": [1]}),
    ("/generate", {"text": "a", "image_data": [{"path": "a"}]}),
    ("/generate", {"text": "a", "sampling_params": {"unknown": 1}}),
    ("/generate", {"text": "a", "sampling_params": [{"top_p": 2}]}),
    ("/v1/completions", {"prompt": 1}),
    ("/v1/chat/completions", {"messages": [{"role": "nobody"}]}),
    ("/v1/embeddings", {"input": [1.5]}),
    ("/close_session", {}),
]


@pytest.fixture
def document(router):
    return router.call("/openapi.json")[1]


def test_every_route_is_described_and_in_the_manual(router, document):
    described = {(path, method.upper()) for path, methods in document["paths"].items() for method in methods}
    assert described == set(router.operations())
    mounted = {(each.resource.canonical, each.method) for each in router.app.router.routes() if each.method != "*"}
    assert described == {(path, method) for path, method in mounted if method != "HEAD"}
    manual = (ROOT / "docs/reference/api.md").read_text()
    assert [path for path in document["paths"] if f"{path}`" not in manual] == []


def test_the_schemas_are_valid_and_no_field_of_a_body_is_left_untyped(router, document):
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) == schemas.keys()
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    for body in {body for route in router.routes for body in route.doc.bodies}:
        for name, field in schemas[body.__name__]["properties"].items():
            assert all(field.get("anyOf", [field])), (body, name)


def test_the_schemas_and_the_router_agree(router, document):
    def fits(value, part):
        schema = part["content"]["application/json"]["schema"]
        return Draft202012Validator(schema | {"components": document["components"]}).is_valid(value)

    for path, body in GOOD + BAD:
        operation, (status, reply) = document["paths"][path]["post"], router.call(path, body)
        assert fits(body, operation["requestBody"]) == (status == 200) == ((path, body) in GOOD), (path, body, reply)
        assert reply is None or fits(reply, operation["responses"]["2XX" if status == 200 else "default"])


def test_it_names_the_keys_that_routes_need(start_router, document):
    router = start_router(api_key="a", admin_key="b")
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            with router.open(re.sub("{.*}", "x", path), method=method.upper()) as reply:
                assert (reply.status == 401) == bool(operation["security"]), path
