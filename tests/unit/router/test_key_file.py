import codecs
from hashlib import sha256

import pytest

from kvrelay.protocol.errors import StartupError
from kvrelay.router.tenants.key_file import KeyFile
from kvrelay.router.tenants.tenant import Tenant
from kvrelay.settings import RouterSettings

GOOD = f"""\
tenants:
  no:  # a name, and not YAML's false
    keys: [0123, sha256:{sha256(b"sk-hashed").hexdigest()}]
    models: org/a
    tokens_per_minute: 1000
    weight: 0.5
  b:
    keys: sk-b
  suspended:
    keys: []
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "keys.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return KeyFile(str(path), "sk-admin")

    return read


@pytest.mark.parametrize(
    "text", [GOOD, codecs.BOM_UTF8 + GOOD.replace("\n", "\r\n").encode()], ids=["clean", "Windows"]
)
def test_each_key_finds_its_tenant(read, text):
    first = Tenant(name="no", models=("org/a",), tokens_per_minute=1000, weight=0.5)
    keys = ["0123", "sk-hashed", "sk-b", "", "83", f"sha256:{sha256(b'sk-hashed').hexdigest()}"]
    assert [*map(read(text).tenant_of, keys)] == [first, first, Tenant(name="b"), None, None, None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("    sk-secret: 1", "no such field; it has keys, models"),
        ("    weight: sk-secret", "`weight`: Expected `float`"),
        ("    weight: .nan", "`weight`"),
        ("    weight: nan", "`weight`"),
        ("    requests_per_minute: 0", "`requests_per_minute`: Expected `int` >= 1"),
        ("    max_priority: [sk-secret]", "a single value"),
        ("    max_requests:", "`max_requests` has no value"),
        ("    cache_group: None", "for none, leave the field out"),
        ("\tweight: 2", "the line has a tab"),
        ("    weight:\xa02\n    max_requests: 1", "the line has a no-break space"),
        ("    models: []", "`models` is empty"),
        ("    keys: [sk-secret]", "'keys' is given twice"),
        ("  a/b: {keys: [sk-secret]}", "`name`"),
        ("  b: sk-secret", "expected a tenant's fields"),
        ("  b: {weight: 2}", "has no `keys`"),
        ("  b: {keys: [sk-a]}", "this key is on line 3 too"),
        ("  b: {keys: [sk-admin]}", "this key is the --admin-key"),
        ("  b: {keys: [sk-secret sk-other]}", "no space"),
        ("  b: {keys: }", "a key has from 1"),
        ("  b: {keys: null}", "a key has from 1"),
        ("  b: {keys: [sha256:sk-secret]}", "64 hexadecimal digits"),
        (f"  b: {{keys: [sha256:{sha256().hexdigest()}]}}", "an empty key"),
        ("  b: {keys: [*sk-secret]}", "aliases"),
        ("  b: {keys: [sk-secret", "expected ',' or ']'"),
        ("sk-secret: b", "`tenants:`, and nothing beside it"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_without_its_text(read, line, cause):
    with pytest.raises(StartupError, match=r"--key-file .*keys\.yaml, line 4: ") as refusal:
        read(f"tenants:\n  a:\n    keys: [sk-a]\n{line}\n")
    assert cause in str(refusal.value) and "sk-" not in str(refusal.value)


@pytest.mark.parametrize("field", ["cache_group", "models", "weight", "max_requests"])
def test_null_stands_for_the_default_and_not_for_a_name(read, field):
    assert read(f"tenants: {{a: {{keys: [sk-a], {field}: null}}}}").tenant_of("sk-a") == Tenant(name="a")


def test_no_tenants_must_be_said_and_not_left_to_an_empty_file(read):
    with pytest.raises(StartupError, match="is empty"):
        read("# to do\n")
    assert read("tenants: {}").tenant_of("") is None


def test_a_key_file_excludes_the_api_key():
    with pytest.raises(StartupError, match="--api-key cannot go with --key-file"):
        RouterSettings(api_key="sk-a", key_file="keys.yaml")
