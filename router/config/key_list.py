"""An app's keys as one list, whether its config names them or `sluice key add` made them."""

import functools
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from router.config.keys import KeyRecord, name_of
from router.config.routing import Tenant
from router.flow.config import Limits


class KnownKey(NamedTuple):
    """One key, and whose it is."""

    hash: str
    tenant: str
    name: str
    expires: datetime | None = None
    limits: Limits | None = None
    created: datetime | None = None  # only a key that was added live has this


def listed_keys(tenants: Iterable[Tenant]) -> Iterator[KnownKey]:
    """Yield the keys that a config lists, including any that was revoked."""
    for tenant in tenants:
        for key in tenant.keys:
            if isinstance(key, str):
                yield KnownKey(key, tenant.name, name_of(key))
            else:
                limits = _shared(*vars(key.limits).items()) if key.limits else None
                yield KnownKey(key.hash, tenant.name, key.name, key.expires, limits)


def added_keys(record: KeyRecord) -> Iterator[KnownKey]:
    """Yield the keys that were added live, including any whose tenant is no longer listed."""
    for key_hash, key in record.added.items():
        limits = _read_limits(msgspec.json.encode(key.limits)) if key.limits else None
        yield KnownKey(key_hash, key.tenant, key.name, key.expires, limits, key.created)


def keys_in_force(tenants: list[Tenant], record: KeyRecord) -> list[KnownKey]:
    """Return the keys that work until they expire, given the record once these tenants are listed.

    An added key works only while its tenant is listed, as an unlisted tenant has no limits.
    """
    names = {tenant.name for tenant in tenants}
    listed = [key for key in listed_keys(tenants) if key.hash in record.in_force]
    return listed + [key for key in added_keys(record) if key.tenant in names]


class _SharedLimits(Limits):
    """Limits that are one object for all the keys that have them, in any process.

    Thousands of keys have only a few sets of limits between them. Every table has them all, and
    separate objects would take the Router a tenth of a second to unpickle and compare.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, tuple(vars(self).items())


@functools.lru_cache(maxsize=1024)
def _shared(*fields: tuple[str, Any]) -> Limits:
    return _SharedLimits.model_construct(**dict(fields))


@functools.lru_cache(maxsize=1024)
def _read_limits(written: bytes) -> Limits:
    return _shared(*vars(Limits.model_validate(msgspec.json.decode(written))).items())
