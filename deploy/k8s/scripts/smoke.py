"""`helm test`: asks each model for an answer and, where there are prefill nodes, checks that they are of use."""

import json
import os
import random
import ssl
import sys
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # like a probe, it cannot know the name that the certificate is for
TLS.check_hostname, TLS.verify_mode = False, ssl.CERT_NONE


def call(path: str, key: str, body: Any = None) -> Any:
    headers = {"Authorization": f"Bearer {os.environ.get(key, '').strip()}"}
    request = urllib.request.Request(os.environ["ROUTER"] + path, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120, context=TLS) as response:
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        sys.exit(f"{path} answered {error.code}: {error.read().decode()}")


def check(model: str, threshold: str) -> None:
    """`model` is empty for the router's own. `threshold` is in tokens, "measured", or empty if it is colocated."""
    named = {"model": model} if model else {}
    query = f"?{urllib.parse.urlencode(named)}"

    def nodes(role: str) -> list[Any]:
        return [node for node in call(f"/cluster{query}", "KVRELAY_ADMIN_KEY")["nodes"] if node["role"] == role]

    def can_pair() -> bool:
        offered = [node["fingerprint"] for node in nodes("prefill") if node["state"] == "ready"]
        return any(node["fingerprint"] in offered for node in nodes("decode"))

    has_no_key = "HAS_TENANTS" in os.environ and "KVRELAY_API_KEY" not in os.environ
    if has_no_key or not call(f"/model_info{query}", "KVRELAY_API_KEY")["is_generation"]:
        call(f"/health_generate{query}", "KVRELAY_ADMIN_KEY")
        print(f"{model or 'the model'} computed a probe, which needs no hand-off")
        return
    prompt = random.choices(range(100), k=32 + (int(threshold) if threshold.isdecimal() else 32))  # no cache has it
    before = {node["id"]: node for node in nodes("decode")}
    reply = call("/v1/completions", "KVRELAY_API_KEY", named | {"prompt": prompt, "max_tokens": 8, "ignore_eos": True})
    moved, fallbacks = (
        sum(node[counter] - before.get(node["id"], {}).get(counter, 0) for node in nodes("decode"))
        for counter in ("kv_bytes_received", "fallbacks")
    )
    print(f"{reply['usage']['completion_tokens']} tokens came from {reply['model']}, and {moved} bytes of KV moved")
    kept_by_choice = threshold == "measured" and not fallbacks and can_pair()
    if threshold and moved <= 0 and not kept_by_choice:
        sys.exit("the decode node computed the prompt itself: its log says why it has no prefill node")


for each in json.loads(os.environ["HANDED_OFF_FROM"]).items():
    check(*each)
