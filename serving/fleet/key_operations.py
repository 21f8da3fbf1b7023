"""The admin operations on API keys: list, add, edit and revoke.

They change the record of keys and never the config, so no apply, deploy or rollback undoes them.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec
from pydantic import ValidationError

from policies.settings import describe, suggest
from router.config.key_list import KnownKey, added_keys, keys_in_force, listed_keys
from router.config.keys import (
    PLAIN_KEY,
    SHORT_HASH,
    AddedKey,
    KeyRecord,
    RecordError,
    format_time,
    hash_of,
    new_key,
)
from router.config.routing import Key
from router.errors import ApiError
from router.table import AdminReply
from serving.config.file import ConfigError, parse_args
from serving.fleet.reconciler import Reconciler
from serving.keyring import KEYS_IGNORED, unspendable_budgets

Json = dict[str, Any]

_DONE = {"add": "added", "edit": "edited", "revoke": "revoked"}


class KeyAdmin:
    """Answers the routes under `/admin/keys`.

    No method awaits between reading the record and replacing it, so no change can be lost.
    """

    def __init__(self, reconciler: Reconciler) -> None:
        self._fleet = reconciler

    async def list_keys(self, tenant: str | None) -> AdminReply:
        """Describe the keys of every tenant, or of one."""
        keys = [key for key in self._all_keys() if tenant in (None, key.tenant)]
        if tenant is not None and not keys and tenant not in self._tenants():
            return self._no_tenant(tenant)
        keys.sort(key=lambda key: (key.tenant, key.name))
        return AdminReply(200, {"keys": self._describe(keys)})

    async def add_key(self, tenant: str, name: str, fields: Json) -> AdminReply:
        """Add a key. Unless `fields` has the hash of an existing one, make it and reply with it."""
        if tenant not in self._tenants():
            return self._no_tenant(tenant)
        made = {} if "hash" in fields else {"key": new_key()}
        written = {"hash": hash_of(made["key"].encode())} if made else {}
        key = _parse(written | fields | {"name": name})
        if isinstance(key, AdminReply):
            return key
        if refusal := self._unspendable(key, fields):
            return refusal
        record = self._fleet.state.keys
        if key.hash in record.in_force | record.revoked or key.hash in record.added:
            return _refusal(409, "key_exists", "This key is in use already, or was revoked.")
        if self._named(tenant, key.name):
            message = f"Tenant {tenant!r} already has a key named {key.name!r}."
            return _refusal(409, "key_exists", message)
        return await self._store("add", tenant, key, datetime.now(UTC), made)

    async def edit_key(self, tenant: str, name: str, fields: Json) -> AdminReply:
        """Change the expiry of an added key, and those of its limits that are given."""
        old = self._find(tenant, name)
        if isinstance(old, AdminReply):
            return old
        if not old.created:
            message = f"The config lists the key {old.name!r}; change it there, and apply the file."
            return _refusal(409, "key_in_config", message)
        if not fields or fields.keys() - {"expires", "limits"}:
            return _refusal(422, "invalid_key", "Give expires or limits; nothing else can change.")
        limits = fields.get("limits", {})
        if isinstance(limits, dict):
            limits = self._fleet.state.keys.added[old.hash].limits | limits
        kept = {"name": old.name, "hash": old.hash, "expires": old.expires}
        key = _parse(kept | fields | {"limits": limits}, may_have_expired="expires" not in fields)
        if isinstance(key, AdminReply):
            return key
        if refusal := self._unspendable(key, fields):
            return refusal
        return await self._store("edit", tenant, key, old.created, {})

    async def revoke_key(self, tenant: str, name: str) -> AdminReply:
        """End a key for good, whether it was added live or the config lists it."""
        key = self._find(tenant, name)
        if isinstance(key, AdminReply):
            return key
        return await self._commit("revoke", key, self._fleet.state.keys.revoking(key.hash, tenant))

    async def tenants_with_keys(self, args: Any) -> AdminReply:
        """Say which tenants would have a key under a config, or None if callers would need none.

        With no `args`, it is the live config once a key is added.
        """
        fleet = self._fleet
        try:
            config = fleet.config if args is None else parse_args(args)
        except ConfigError:
            return AdminReply(200, {"tenants": None})  # applying it will say what is wrong
        record = config.keys_after(fleet.state.keys)
        needed = config.auth != "none" if args is None else config.needs_keys(record)
        tenants = {key.tenant for key in keys_in_force(config.tenants, record)}
        return AdminReply(200, {"tenants": sorted(tenants) if needed else None})

    async def _store(
        self, verb: str, tenant: str, key: Key, created: datetime, made: Json
    ) -> AdminReply:
        limits = key.limits.model_dump(mode="json", exclude_defaults=True) if key.limits else {}
        added = AddedKey(tenant, key.name, created, key.expires, limits)
        known = KnownKey(key.hash, tenant, key.name, key.expires, key.limits, created)
        reply = await self._commit(verb, known, self._fleet.state.keys.adding(key.hash, added))
        if reply.status == 200:
            reply.body.update(made)
        return reply

    async def _commit(self, verb: str, key: KnownKey, record: KeyRecord) -> AdminReply:
        fleet = self._fleet
        try:
            await fleet.change_keys(record)
        except RecordError as error:
            return _refusal(503, "key_record_unavailable", f"Nothing was changed: {error}")
        (described,) = self._describe([key])
        terms = "" if verb == "revoke" else _terms(described)
        change = f"tenants.{key.tenant}.keys: {_DONE[verb]} {key.name}{terms}"
        fleet.history.note(f"key {verb}", [change])
        warnings = []
        if fleet.config.auth == "none" and verb != "revoke":
            warnings.append(KEYS_IGNORED)
        if not key.created:
            warnings.append("the config still lists this key, which stays revoked; remove it there")
        return AdminReply(200, described | {"warnings": warnings}, table=fleet.publisher.table)

    def _unspendable(self, key: Key, fields: Json) -> AdminReply | None:
        """Refuse a budget of money that `fields` gives, if no request could ever cost anything."""
        for budget in unspendable_budgets(self._fleet.config, key.limits):
            if budget in (fields.get("limits") or {}):
                message = f"limits.{budget}: would never be spent; give a model `prices`"
                return _refusal(422, "invalid_key", message)
        return None

    def _tenants(self) -> list[str]:
        return [tenant.name for tenant in self._fleet.config.tenants]

    def _all_keys(self) -> list[KnownKey]:
        return [*listed_keys(self._fleet.config.tenants), *added_keys(self._fleet.state.keys)]

    def _unrevoked(self, tenant: str) -> list[KnownKey]:
        record = self._fleet.state.keys
        own = (key for key in self._all_keys() if key.tenant == tenant)
        return [key for key in own if not record.rejects(key.hash, tenant)]

    def _named(self, tenant: str, name: str) -> list[KnownKey]:
        return [key for key in self._unrevoked(tenant) if key.name == name]

    def _find(self, tenant: str, name: str) -> KnownKey | AdminReply:
        """Return the key with this name, or else the one whose hash starts with it."""
        own = self._unrevoked(tenant)
        if not own and tenant not in self._tenants():
            return self._no_tenant(tenant)
        start = "sha256:" + name.lower().removeprefix("sha256:").rstrip(".")
        found = {key.hash: key for key in own if key.name == name} or {
            key.hash: key for key in own if len(start) >= SHORT_HASH and key.hash.startswith(start)
        }
        if len(found) > 1:
            message = f"Several keys fit {name!r}; give one's hashStart, from `key list --json`."
            return _refusal(409, "key_ambiguous", message)
        if not found:
            shown = PLAIN_KEY.sub("...", name)
            message = f"Tenant {tenant!r} has no working key {shown!r}; see `sluice key list`."
            return _refusal(404, "key_not_found", message)
        return found.popitem()[1]

    def _no_tenant(self, tenant: str) -> AdminReply:
        names = self._tenants()
        hint = suggest(tenant, names) if names else "add it to `tenants`, and apply the file"
        return _refusal(404, "tenant_not_found", f"The config lists no tenant {tenant!r}; {hint}")

    def _describe(self, keys: list[KnownKey]) -> list[Json]:
        record, tenants, now = self._fleet.state.keys, set(self._tenants()), datetime.now(UTC)

        def state(key: KnownKey) -> str:
            if record.rejects(key.hash, key.tenant):
                return "revoked"
            if key.expires and key.expires <= now:
                return "expired"
            return "active" if key.tenant in tenants else "tenant-unlisted"

        return [
            {
                "tenant": key.tenant,
                "name": key.name,
                "hashStart": key.hash[:SHORT_HASH],
                "state": state(key),
                "source": "command" if key.created else "config",
                "created": key.created and format_time(key.created),
                "expires": key.expires and format_time(key.expires),
                "limits": key.limits.model_dump(exclude_defaults=True) if key.limits else {},
            }
            for key in keys
        ]


def _terms(described: Json) -> str:
    """Return a key's expiry and limits, for the history."""
    terms = {"expires": described["expires"] or "never", **described["limits"]}
    return f" ({', '.join(f'{name} {value}' for name, value in terms.items())})"


def _parse(written: Json, may_have_expired: bool = False) -> Key | AdminReply:
    try:
        key = Key.model_validate(written)
    except ValidationError as error:
        return _refusal(422, "invalid_key", "; ".join(describe(error)))
    if key.expires and key.expires <= datetime.now(UTC) and not may_have_expired:
        return _refusal(422, "invalid_key", f"expires: {format_time(key.expires)} has passed")
    return key


def _refusal(status: int, code: str, message: str) -> AdminReply:
    return AdminReply(status, msgspec.json.decode(ApiError.of(status, code, message).body))
