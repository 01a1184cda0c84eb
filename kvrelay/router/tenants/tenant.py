"""A tenant's settings, the tenant of the request that is being handled, and the ids that only that tenant can use."""

from contextvars import ContextVar
from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.protocol.messages import Priority
from kvrelay.protocol.sampling_params import TenantWeight

TenantName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*\Z", max_length=64)]
_Limit = Annotated[int, Meta(ge=1, le=10**15)] | None


class Tenant(Struct, frozen=True, kw_only=True):
    """A tenant as the key file has it, but for its keys."""

    name: TenantName
    models: tuple[Annotated[str, Meta(min_length=1)], ...] = ()  # by default all; the first is its default model
    requests_per_minute: _Limit = None
    tokens_per_minute: _Limit = None
    max_requests: _Limit = None  # under way at once
    max_priority: Priority = 0
    weight: TenantWeight = 1.0
    cache_group: TenantName | None = None  # tenants of one group share cached prefixes

    @property
    def cache_scope(self) -> str:
        """What its cache keys are salted with. A group is distinct from a tenant of the same name."""
        return f"group {self.cache_group}" if self.cache_group else self.name

    def may_use(self, model: str) -> bool:
        return not self.models or model in self.models


# `Authorizer` sets it for a request's task, and the threads that work for that task inherit it. It is None without
# `--key-file`, and for the admin key. Callbacks of the event loop must not read it, as they serve all requests.
current_tenant: ContextVar[Tenant | None] = ContextVar("tenant", default=None)


def current_tenant_name() -> str:
    tenant = current_tenant.get()
    return tenant.name if tenant else ""


def scoped(name: str) -> str:
    """The id within the cluster of a session, a response or a request that the current tenant calls `name`.

    A tenant's name has no slash, so no tenant can spell another's ids. The admin key uses them in this full form.
    """
    tenant = current_tenant.get()
    return f"{tenant.name}/{name}" if tenant else name
