"""`helm test`: asks for an answer and, where there are prefill nodes, checks that its KV came from one."""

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


def received() -> dict[str, int]:
    return {node["id"]: node["kv_bytes_received"] for node in call("/cluster", "KVRELAY_ADMIN_KEY")["nodes"]}


threshold = os.environ.get("HANDED_OFF_FROM")
prompt = random.choices(range(100), k=int(threshold or 0) + 32)  # so that no cache has it
before = received()
reply = call("/v1/completions", "KVRELAY_API_KEY", {"prompt": prompt, "max_tokens": 8, "ignore_eos": True})
moved = sum(count - before.get(node, 0) for node, count in received().items())
print(f"{reply['usage']['completion_tokens']} tokens came back, and {moved} bytes of KV moved")
if threshold and moved <= 0:
    sys.exit("the decode node computed the prompt itself: its log says why it has no prefill node")
