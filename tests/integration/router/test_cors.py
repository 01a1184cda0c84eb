"""`--allowed-origins`, in a real browser."""

import json

import pytest

from kvrelay.net.cors import parse_origins
from kvrelay.protocol.errors import StartupError
from tests.support.browser import browser


def test_origins_are_taken_as_people_type_them():
    typed = " HTTPS://App.example.com:443/, http://[::1]:3000,https://bücher.example,tauri://localhost"
    sent = {"https://app.example.com", "http://[::1]:3000", "https://xn--bcher-kva.example", "tauri://localhost"}
    assert parse_origins(typed) == sent


@pytest.mark.parametrize("typed", ["*", "null", "a.example", "https://*.a.example", "https://a/b", "http://a:99999"])
def test_what_is_not_one_origin_is_refused(typed):
    with pytest.raises(StartupError, match="--allowed-origins takes origins like"):
        parse_origins(typed)


def test_only_a_named_origin_reads_replies_streams_and_errors(start_router, tmp_path):
    named, other = start_router(), start_router()
    keyed, keyless = (start_router(allowed_origins=named.url, api_key=key) for key in ("key", None))

    def call(router, path="/v1/completions", key="key", **body):
        """The status, whether the request's id can be read, and the end of the reply."""
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json", "X-Stainless-Os": "any"}
        options = {"method": "POST", "headers": headers, "body": json.dumps({"prompt": "a"} | body)}
        return page.run(f"""fetch("{router.url}{path}", {json.dumps(options)}).then(
            async (reply) => [reply.status, reply.headers.has("X-Request-Id"), (await reply.text()).trim().slice(-6)],
            () => "blocked")""")

    with browser(tmp_path) as page:
        page.visit(f"{named.url}/v1/models")
        assert call(keyed, stream=True) == call(keyless, stream=True) == [200, True, "[DONE]"]
        assert call(keyed, key="wrong")[0] == 401
        assert call(keyless, "/flush_cache")[0] == 403
        page.visit(f"{other.url}/v1/models")
        assert call(keyed) == call(keyless) == "blocked"
    assert len(keyed.node.submits) == len(keyless.node.submits) == 1
