"""`helm test`: asks for an answer and, where there are prefill nodes, checks that they are of use."""

import json
import os
import random
import sys
import urllib.error
import urllib.request
from typing import Any


def call(path: str, key: str, body: Any = None) -> Any:
    headers = {"Authorization": f"Bearer {os.environ.get(key, '')}"}
    request = urllib.request.Request(os.environ["ROUTER"] + path, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{path} answered {error.code}: {error.read().decode()}")


def nodes(role: str) -> list[Any]:
    return [node for node in call("/cluster", "KVRELAY_ADMIN_KEY")["nodes"] if node["role"] == role]


def can_pair() -> bool:
    offered = [node["fingerprint"] for node in nodes("prefill") if node["state"] == "ready"]
    return any(node["fingerprint"] in offered for node in nodes("decode"))


threshold = os.environ.get("HANDED_OFF_FROM", "")  # tokens, "measured", or nothing in a colocated cluster
prompt = random.choices(range(100), k=32 + (int(threshold) if threshold.isdecimal() else 32))  # no cache has it
before = {node["id"]: node for node in nodes("decode")}
reply = call("/v1/completions", "KVRELAY_API_KEY", {"prompt": prompt, "max_tokens": 8, "ignore_eos": True})
moved, fallbacks = (
    sum(node[counter] - before.get(node["id"], {}).get(counter, 0) for node in nodes("decode"))
    for counter in ("kv_bytes_received", "fallbacks")
)
print(f"{reply['usage']['completion_tokens']} tokens came back, and {moved} bytes of KV moved")
kept_by_choice = threshold == "measured" and not fallbacks and can_pair()
if threshold and moved <= 0 and not kept_by_choice:
    sys.exit("the decode node computed the prompt itself: its log says why it has no prefill node")
