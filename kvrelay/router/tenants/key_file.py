"""`--key-file`: the tenants and their keys, which are read again whenever the file changes.

An error names a line and never quotes a value, as any value may be a misplaced key.
"""

import asyncio
import logging
import re
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from yaml import Node, ScalarNode

from kvrelay.protocol.errors import StartupError
from kvrelay.router.tenants.tenant import Tenant
from kvrelay.yaml_file import YamlFile, is_blank, is_null, items_of

log = logging.getLogger(__name__)

MAX_TENANTS = 4096
POLL_SECONDS = 0.5

_KEY = re.compile(r"[!-~]{1,1024}")  # what a header can carry
_HASHED = "sha256:"
_NOT_GROUPS = "none", "null", "no", "off", "false"
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Tenant)}
_FIELDS = ["keys", *(name for name in _TYPES if name != "name")]


class KeyFile:
    """The tenants that are in force, by their keys' hashes. A look-up's timing therefore tells nothing of a key."""

    def __init__(self, path: str, admin_key: str | None) -> None:
        """Raises `StartupError` if the file is not valid."""
        self._path, self._admin_key = Path(path).expanduser(), admin_key
        self.is_current = True  # false while the file is refused, and an earlier version stays in force
        self._version = self._stat()
        self._adopt(read_key_file(self._path, admin_key))

    def tenant_of(self, key: str) -> Tenant | None:
        return self._by_hash.get(_hash(key))

    async def watch(self) -> None:
        """Runs until cancelled. A change is read once the file has stayed the same for a poll, so not half-written."""
        last = self._version
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before, last = last, await asyncio.to_thread(self._stat)
            if before == last != self._version:
                self._version = last
                await self._reload()

    async def _reload(self) -> None:
        try:
            self._adopt(await asyncio.to_thread(read_key_file, self._path, self._admin_key))
        except StartupError as error:
            self.is_current = False
            log.error("%s; the keys that were read before stay in force", error)
        else:
            self.is_current = True
            log.info("read --key-file %s again: it has %d tenants", self._path, len(self.tenants))

    def _adopt(self, by_hash: dict[bytes, Tenant]) -> None:
        self._by_hash, self.tenants = by_hash, {tenant.name: tenant for tenant in by_hash.values()}
        self.lowest_weight = min((tenant.weight for tenant in self.tenants.values()), default=1.0)

    def _stat(self) -> tuple[int, ...]:
        """Follows links, as Kubernetes changes a mounted Secret by pointing a link at a new folder."""
        try:
            found = self._path.stat()
        except OSError:
            return ()
        return found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns


def read_key_file(path: Path, admin_key: str | None) -> dict[bytes, Tenant]:
    """The tenant of each key, by the key's hash."""
    file, expected = YamlFile(path, "--key-file"), "`tenants:`, and nothing beside it"
    sections = [*file.entries(file.root, expected)]
    if not sections:  # as a file is while it is being written
        raise StartupError(f"--key-file {path} is empty; for no tenants at all, write `tenants: {{}}`")
    if other := next((name for name, _ in sections if name.value != "tenants"), None):
        raise file.error(other, f"expected {expected}")
    tenants: dict[bytes, Tenant] = {}
    owners = {_hash(admin_key): "is the --admin-key"} if admin_key else {}
    for count, (name, entry) in enumerate(file.entries(sections[0][1], "a mapping of names to tenants"), 1):
        if count > MAX_TENANTS:
            raise file.error(name, f"there are over {MAX_TENANTS} tenants")
        tenant, keys = _read_tenant(file, name, entry)
        for node in keys:
            if (digest := _read_key(file, node)) in owners:
                raise file.error(node, f"this key {owners[digest]}")
            tenants[digest], owners[digest] = tenant, f"is on line {node.start_mark.line + 1} too"
    return tenants


def _read_tenant(file: YamlFile, name: ScalarNode, entry: Node) -> tuple[Tenant, list[Node]]:
    """A tenant, and the nodes of its keys."""
    values, keys = {"name": _read_value(file, name, "name")}, None
    for field, node in file.entries(entry, f"a tenant's fields: {', '.join(_FIELDS)}"):
        if field.value not in _FIELDS:
            raise file.error(field, f"a tenant has no such field; it has {', '.join(_FIELDS)}")
        if field.value == "keys":
            keys = items_of(node)
        elif is_blank(node):
            raise file.error(field, f"a tenant's `{field.value}` has no value; write null for its default")
        elif not is_null(node):
            values[field.value] = _read_value(file, node, field.value)
        if values.get("cache_group", "").lower() in _NOT_GROUPS:
            raise file.error(node, "tenants would share a `cache_group` of this name; for none, leave the field out")
        if values.get("models") == ():
            raise file.error(node, "`models` is empty; leave it out for all models, or take the keys away for none")
    if keys is None:
        raise file.error(name, "this tenant has no `keys`")
    return Tenant(**values), keys


def _read_value(file: YamlFile, node: Node, field: str) -> Any:
    texts = [_text(file, each) for each in items_of(node)] if field == "models" else _text(file, node)
    try:
        return msgspec.convert(texts, _TYPES[field], strict=False)
    except msgspec.ValidationError as error:
        raise file.error(node, f"a tenant's `{field}`: {error}") from None


def _read_key(file: YamlFile, node: Node) -> bytes:
    """The hash of a key, which the file may hold in place of the key."""
    key = _text(file, node)
    if key.startswith(_HASHED):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", digits := key.removeprefix(_HASHED)):
            raise file.error(node, f"`{_HASHED}` needs 64 hexadecimal digits")
        if bytes.fromhex(digits) == _hash(""):  # as an unset shell variable gives
            raise file.error(node, "this is the hash of an empty key")
        return bytes.fromhex(digits)
    if is_null(node) or not _KEY.fullmatch(key):
        raise file.error(node, "a key has from 1 to 1,024 ASCII characters, and no space")
    return _hash(key)


def _text(file: YamlFile, node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise file.error(node, "expected a single value")
    return str(node.value)


def _hash(key: str) -> bytes:
    return sha256(key.strip().encode(errors="surrogateescape")).digest()
