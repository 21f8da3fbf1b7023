"""Keeps an app's record of API keys in step with its config, and refuses what is unsafe."""

import ipaddress
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from router.config.key_list import added_keys, keys_in_force, listed_keys
from router.config.keys import (
    SHORT_HASH,
    KeyRecord,
    load_record,
    record_path,
    save_record,
    short_hash,
)
from router.flow.config import Limits
from serving.config.file import ConfigError
from serving.config.root import Config

logger = logging.getLogger("sluice")

KEYS_SHOWN = 20  # in the warnings of one kind, as a config may have thousands
KEYS_IGNORED = "the config says `auth: none`, so anyone is let in. Keys count once that is removed"


@dataclass(frozen=True)
class Keyring:
    """One app's access to `keys.json`, the record of the keys that are in force or revoked.

    In each method, `known` is the running app's own copy of the record. It outlasts a lost file or
    a new `stateDir`.
    """

    app: str
    host: str  # where Serve listens

    def read(self, config: Config, known: KeyRecord) -> KeyRecord:
        """Return the record on disk, joined with the known one."""
        return known.joined(load_record(record_path(config.state_dir, self.app)))

    def check_closed(self, config: Config, before: KeyRecord) -> None:
        """Raise ConfigError if this config would let other machines in without saying so."""
        needs_keys = config.needs_keys(config.keys_after(before))
        if not (needs_keys or config.auth == "none" or is_loopback(self.host)):
            raise ConfigError(
                f"auth: there are no keys, so anyone who can reach {self.host} could use every "
                "model, as any tenant. Add a key with `sluice key`, set http_options.host to "
                "127.0.0.1, or write `auth: none` to let anyone in"
            )

    def update_record(
        self, config: Config, known: KeyRecord, restored: Mapping[str, str] = {}
    ) -> KeyRecord:
        """Save and return the record as it is once this config is in force, and log any warnings.

        The config may be put in force only after this has returned. The `restored` keys work again
        for their tenants, whatever the record says.
        """
        path = record_path(config.state_dir, self.app)
        stored = load_record(path)
        before = known.joined(stored).pardoning(restored)
        record = config.keys_after(before)
        if record != stored:
            save_record(path, record)
        for warning in self.warnings(config, before):
            logger.warning("WARNING: %s", warning)
        return record

    def warnings(self, config: Config, before: KeyRecord) -> Iterator[str]:
        """Yield what the user should know about the keys before this config is put in force."""
        after = config.keys_after(before)
        yield from _first_few(
            before.why_rejected(key, tenant)
            for key, tenant in config.listed_keys.items()
            if key not in after.in_force
        )
        yield from _first_few(
            f"this config revokes the key {short_hash(key)} of tenant {tenant!r}"
            for key, tenant in after.revoked.items()
            if key not in before.revoked
        )
        yield from _first_few(_shared_names(config, after))
        tenants = {tenant.name for tenant in config.tenants}
        stranded = Counter(key.tenant for key in after.added.values() if key.tenant not in tenants)
        yield from _first_few(
            f"the config does not list tenant {tenant!r}, so its keys from `sluice key add` "
            f"({count:,}) do not work. List it again, or end them with `sluice key revoke`"
            for tenant, count in stranded.items()
        )
        yield from _first_few(
            f"no model has `prices`, so the {budget} of tenant {key.tenant!r}'s key {key.name!r} "
            "is never spent"
            for key in added_keys(after)
            for budget in unspendable_budgets(config, key.limits)
        )
        if config.auth == "none" and after.added:
            yield KEYS_IGNORED
        if config.needs_keys(after) and not keys_in_force(config.tenants, after):
            yield (
                "keys are required and none is in force, so every HTTP request gets 401. "
                "Add one with `sluice key add`, or let anyone in with `auth: none`"
            )


def forbidden_new_keys(old: Config, new: Config, record: KeyRecord) -> list[str]:
    """Return a problem for each key that the new config adds and the record forbids.

    A forbidden key that the old config also lists is left out: a deploy may have brought it in, and
    it must not block every later change.
    """
    added = sorted(new.listed_keys.items() - old.listed_keys.items())
    problems = [record.why_rejected(*each) for each in added if record.rejects(*each)]
    shared_before = set(_shared_names(old, record))
    shared = _shared_names(new, new.keys_after(record))
    return list(_first_few(problems + [each for each in shared if each not in shared_before]))


def unspendable_budgets(config: Config, limits: Limits | None) -> list[str]:
    """Return the names of a key's budgets of money, if no model has prices."""
    if not limits or any(model.prices for model in config.models):
        return []
    budgets = {"costPerDay": limits.cost_per_day, "costPerMonth": limits.cost_per_month}
    return [name for name, amount in budgets.items() if amount < math.inf]


def _shared_names(config: Config, record: KeyRecord) -> Iterator[str]:
    """Yield a problem for each working key of the config that has the name of an added one."""
    taken = {(key.tenant, key.name) for key in added_keys(record)}
    for key in listed_keys(config.tenants) if taken else ():
        if (key.tenant, key.name) in taken and key.hash in record.in_force:
            yield (
                f"tenant {key.tenant!r} has a key named {key.name!r} in the config and one from "
                "`sluice key add`, which would count as one. Rename or revoke either"
            )


def _first_few(lines: Iterable[str]) -> Iterator[str]:
    rest = iter(lines)
    yield from islice(rest, KEYS_SHOWN)
    if more := sum(1 for _ in rest):
        yield f"and {more:,} more like the last"


def keys_to_restore(config: Config, hashes: Iterable[str]) -> dict[str, str]:
    """Return the keys of a config, with their tenants, that these hashes or their starts name."""
    listed = config.listed_keys
    found = {}
    for given in hashes:
        start = "sha256:" + given.strip().lower().removeprefix("sha256:").rstrip(".")
        matches = [key for key in listed if key.startswith(start)]
        if len(start) < SHORT_HASH or len(matches) != 1:  # it is not repeated, as it may be a key
            raise ConfigError(
                "a key to restore must be listed in this config, and be named by at least the "
                "first 8 digits of its hash"
            )
        found[matches[0]] = listed[matches[0]]
    return found


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
