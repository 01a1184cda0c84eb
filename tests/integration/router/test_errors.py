"""What clients look for in a refusal, beside its message."""

import openai
import pytest

from kvrelay.router.admin.tuning import EXPERT_RECORD_PATHS
from tests.support.router_harness import BODIES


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


def test_param_is_the_field_at_fault_as_the_client_wrote_it(router):
    for fields, param in [
        ({"top_p": 2}, "top_p"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "nobody"}]}, "messages[0].role"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"repeat_penalty": 9}, "repeat_penalty"),
        ({"stream_options": {"include_internal_content": True}}, "stream_options.include_internal_content"),
        ({"model": "other"}, "model"),
        ({"regex": "a", "ebnf": "b"}, None),
    ]:
        _, reply = router.call("/v1/chat/completions", BODIES["/v1/chat/completions"] | fields)
        assert reply["error"]["param"] == param, reply


@pytest.mark.long
@pytest.mark.parametrize("node_tokens", [100, 10**6], ids=["the node's limit", "the model's limit"])
def test_litellm_and_langchain_recognise_every_context_overflow(start_router, monkeypatch, node_tokens):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or the import downloads it
    import litellm
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    router = start_router(max_tokens=node_tokens)
    url, limit = f"{router.url}/v1", min(node_tokens, router.processor.tokenizer.context_length)
    for texts, max_tokens in [
        (["\1" * limit], None),
        (["a"], limit),
        (["a " * 10**6], None),
        (["a" * 2**24], None),
        (["a"] * 4097, None),
    ]:
        messages = [{"role": "user", "content": text} for text in texts]
        options = {"base_url": url, "api_key": "none", "max_tokens": max_tokens, "max_retries": 0}
        for provider, stream in ("openai", False), ("openai", True), ("hosted_vllm", False):
            with pytest.raises(litellm.ContextWindowExceededError):
                litellm.completion(f"{provider}/tiny", messages, stream=stream, **options)
        model = ChatOpenAI(model="tiny", **options)
        for call in model.invoke, lambda messages, model=model: list(model.stream(messages)):
            with pytest.raises(ContextOverflowError):
                call(messages)
    for prompt in "\1" * limit, [[1] * (limit + 1)]:
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.text_completion(prompt, "text-completion-openai/tiny", api_base=url, api_key="none")
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.embedding("openai/tiny", ["\1" * (limit + 1)], api_base=url, api_key="none")


def test_an_unknown_path_of_any_form_needs_the_key_to_list_the_routes(start_router):
    router = start_router(api_key="client")
    for path in ["/v1", "/v1/chat/completions/", "/a%0Ab"]:
        router.headers = {}
        assert router.status(path) == 401
        router.headers = {"Authorization": "Bearer client"}
        status, reply = router.call(path, {})
        assert status == 404 and "POST /v1/completions" in reply["error"]["message"]
