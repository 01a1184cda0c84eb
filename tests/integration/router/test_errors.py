"""What clients look for in a refusal, beside its message."""

import openai
import pytest

from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS


def test_the_openai_client_gets_the_codes_that_frameworks_act_on(start_router):
    router, http = start_router(api_key="key", max_tokens=100), openai.DefaultHttpxClient(trust_env=False)
    router.node.mode = "full"

    def code(key="key", **fields):
        with pytest.raises(openai.APIStatusError) as refusal:
            client.with_options(api_key=key).embeddings.create(**{"model": "tiny", "input": "a"} | fields)
        return refusal.value.code

    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0, http_client=http) as client:
        assert code(input="a" * 10**5) == code(input=[1] * 101) == "context_length_exceeded"
        assert code(input="0" * 150) == "context_length_exceeded"
        assert code(model="other") == "model_not_found"
        assert code(key="wrong") == "invalid_api_key"
        assert code() == "rate_limit_exceeded"
        assert code(dimensions=0) is None


def test_a_wrong_method_gets_405_and_the_right_ones(start_router):
    router = start_router(api_key="client", admin_key="operator")
    for key, method, path, allowed in [
        ("client", "GET", "/v1/chat/completions", "POST"),
        ("client", "GET", "/generate", "POST, PUT"),
        ("client", "DELETE", "/v1/models/tiny", "GET, HEAD"),
        ("operator", "GET", "/cluster/nodes/d/drain", "POST"),
    ]:
        router.headers = {"Authorization": f"Bearer {key}"}
        with router.open(path, method=method) as reply:
            assert (reply.status, reply.headers["Allow"]) == (405, allowed)
            assert f"not {method}" in reply.read().decode()
    router.headers = {}
    assert router.status("/generate") == 401


@pytest.mark.parametrize("path", ["/load_lora_adapter", "/unload_lora_adapter"])
def test_the_routes_for_adapters_refuse_in_sglangs_form_like_the_commands(start_router, path):
    router = start_router(admin_key="operator")
    assert router.call(path, {}) == router.call("/pause_generation", {})


def test_a_head_request_changes_nothing(router):
    for path in [*EXPERT_RECORD_PATHS.values(), "/flush_cache", "/release_memory_occupation", "/open_session"]:
        with router.open(path, method="HEAD") as reply:
            assert reply.status == 405, path


def test_an_operators_option_in_the_query_is_refused_and_not_passed_over(router):
    for path, name, body in [
        ("/load_lora_adapter", "pinned", {"lora_name": "a", "lora_path": "b"}),
        ("/cluster/nodes/d/role", "role", {"role": "decode"}),
    ]:
        status, reply = router.call(f"{path}?{name}=true", body)
        assert (status, f"'{name}' goes in a JSON body" in str(reply)) == (400, True)
