"""The load of three tenants, who all send the same prompts to two models that differ only in their weights."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from chaos.live.reference import Case, Reference

NAMED_MODEL = "tuned"
TENANTS: dict[str, dict[str, Any]] = {"first": {}, "second": {"weight": 2}, "third": {"models": [NAMED_MODEL]}}

_PROMPTS_AT_ONCE = 4  # so that one tenant's have mostly ended, and are still cached, when the next tenant's come


def key_of(tenant: str) -> str:
    return f"sk-{tenant}"


def write_key_file(path: Path) -> Path:
    entries = {name: fields | {"keys": [key_of(name)]} for name, fields in TENANTS.items()}
    path.write_text(json.dumps({"tenants": entries}))
    return path


def tenant_cases(own: Reference, named: Reference) -> Iterator[Case]:
    """Endless cases. The first tenant sends each prompt twice, to show that a hit would be seen.

    Each pass over the prompts has a `cache_salt`, the same for all tenants, which makes them new again.
    """
    of_named = {tuple(case.prompt): case for case in named.cases}
    pairs = [(case, of_named[tuple(case.prompt)]) for case in own.cases if tuple(case.prompt) in of_named]
    for number in count():
        salt = str(number) if number else None
        for start in range(0, len(pairs), _PROMPTS_AT_ONCE):
            for tenant, is_new in [("first", True), ("first", False), ("second", True), ("third", True)]:
                for of_own, of_other in pairs[start : start + _PROMPTS_AT_ONCE]:
                    # The third tenant names no model, and must get the only one that it may use.
                    cases = [of_other] if tenant == "third" else [of_own, replace(of_other, model=NAMED_MODEL)]
                    yield from (replace(case, key=key_of(tenant), cache_salt=salt, is_new=is_new) for case in cases)
