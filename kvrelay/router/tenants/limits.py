"""A tenant's limits on one router: requests and tokens a minute, requests at once, and its share of `--max-requests`.

Each rate is a leaky bucket that holds a minute's worth. The counters are in shared memory, so a limit holds for all of
a router's workers together, whichever of them a client's connections reach.
"""

import ctypes
import mmap
import multiprocessing
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import monotonic

from xxhash import xxh3_64_intdigest

from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.http.responses import RateLimited
from kvrelay.router.tenants.key_file import MAX_TENANTS, KeyFile
from kvrelay.router.tenants.tenant import Tenant

_MINUTE = 60.0
_MAX_SLOT_RATIO = 7  # so a flood leaves an eighth of the slots, however low some tenant's weight is
_ROWS = 16 * MAX_TENANTS  # a name keeps its row through reloads, also once it has left the file


class _Row(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_uint64),  # a hash; 0 in a free row
        ("under_way", ctypes.c_int64),
        ("requests", ctypes.c_double),  # the levels of the two buckets
        ("tokens", ctypes.c_double),
        ("updated_at", ctypes.c_double),
    )


class TenantCounters:
    """A hash table of each tenant's counters. Workers share one that was made before they forked."""

    def __init__(self, is_shared: bool) -> None:
        self._rows = (_Row * _ROWS).from_buffer(mmap.mmap(-1, _ROWS * ctypes.sizeof(_Row)))
        self._lock: AbstractContextManager[object] = (
            multiprocessing.get_context("fork").Lock() if is_shared else nullcontext()
        )

    @contextmanager
    def of(self, tenant: Tenant) -> Iterator[_Row]:
        """Locks the table, and gives the tenant's row with its buckets drained up to now."""
        with self._lock:
            row, now = self._find(xxh3_64_intdigest(tenant.name.encode()) or 1), monotonic()
            minutes, row.updated_at = (now - row.updated_at) / _MINUTE, now
            row.requests = _drained(row.requests, tenant.requests_per_minute, minutes)
            row.tokens = _drained(row.tokens, tenant.tokens_per_minute, minutes)
            yield row

    def _find(self, name: int) -> _Row:
        for step in range(_ROWS):
            row: _Row = self._rows[(name + step) % _ROWS]
            if row.name in (0, name):
                row.name = name
                return row
        raise RateLimited(f"the router has seen over {_ROWS} tenants, and must restart to count more", _MINUTE)


def _drained(level: float, per_minute: int | None, minutes: float) -> float:
    return max(0.0, level - per_minute * minutes) if per_minute else 0.0


class TenantLimits:
    """Counts what tenants use. A check raises `RateLimited`, with the time after which it would pass."""

    def __init__(self, keys: KeyFile, counters: TenantCounters) -> None:
        self._keys, self._counters = keys, counters

    def count_request(self, tenant: Tenant) -> None:
        if limit := tenant.requests_per_minute:
            with self._counters.of(tenant) as row:
                if (excess := row.requests + 1 - limit) > 0:
                    raise _over(tenant, f"{limit} requests a minute", excess / limit * _MINUTE)
                row.requests += 1

    def admit(self, tenant: Tenant, free_slots: int) -> "Quota":
        """Counts a request as under way, if the tenant may have one more of the router's `free_slots`.

        A tenant holds at most its weight times the slots that are free. So tenants that flood the router end up with
        slots in proportion to their weights, and always leave some for the others.
        """
        with self._counters.of(tenant) as row:
            _check_tokens(tenant, row)
            if tenant.max_requests and row.under_way >= tenant.max_requests:
                raise _over(tenant, f"{tenant.max_requests} requests under way")
            ratio = min(tenant.weight / self._keys.lowest_weight, _MAX_SLOT_RATIO)
            if len(self._keys.tenants) > 1 and row.under_way >= ratio * free_slots:
                raise _over(tenant, f"{row.under_way} requests under way, its share of a busy router")
            row.under_way += 1
        return Quota(self._counters, self._keys, tenant)


class Quota:
    """What one request under way counts against its tenant. Prompts count as it starts, and output as it ends."""

    def __init__(self, counters: TenantCounters, keys: KeyFile, tenant: Tenant) -> None:
        self._counters, self._keys, self._tenant = counters, keys, tenant
        self._choices: list[Choice] = []
        self._prompt_tokens = self._refund = 0

    def count_prompts(self, choices: list[Choice]) -> None:
        """Any request passes while the bucket is not full. What overflows it makes later requests wait."""
        with self._counters.of(self._tenant) as row:
            _check_tokens(self._tenant, row)
            self._choices, self._prompt_tokens = choices, sum(len(c.prompt) for c in choices if not c.sample_index)
            row.tokens += self._prompt_tokens

    def refund(self) -> None:
        """Gives the prompts back, as the cluster could not serve them."""
        self._refund = self._prompt_tokens

    def release(self) -> None:
        tenant = self._keys.tenants.get(self._tenant.name, self._tenant)  # its rates may have changed meanwhile
        with self._counters.of(tenant) as row:
            row.under_way -= 1
            row.tokens += sum(len(choice.tokens) for choice in self._choices) - self._refund


def _check_tokens(tenant: Tenant, row: _Row) -> None:
    if (limit := tenant.tokens_per_minute) and row.tokens >= limit:
        raise _over(tenant, f"{limit} tokens a minute", (row.tokens - limit) / limit * _MINUTE)


def _over(tenant: Tenant, limit: str, seconds: float = 0.0) -> RateLimited:
    return RateLimited(f"the tenant {tenant.name!r} has reached its limit of {limit}", seconds)
