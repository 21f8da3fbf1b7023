"""Keeps an app's record of API keys in step with its config, and refuses what is unsafe."""

import ipaddress
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from router.config.keys import (
    SHORT_HASH,
    KeyRecord,
    load_record,
    record_path,
    save_record,
    short_hash,
)
from serving.config.file import ConfigError
from serving.config.root import Config

logger = logging.getLogger("sluice")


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
        for key, tenant in config.listed_keys.items():
            if key not in after.in_force:
                yield before.why_rejected(key, tenant)
        for key, tenant in after.revoked.items():
            if key not in before.revoked:
                shown = short_hash(key)
                yield f"this config revokes the key {shown} of tenant {tenant!r}"
        if config.needs_keys(after) and not after.in_force:
            yield (
                "keys are required and none is in force, so every HTTP request gets 401. "
                "Add one with `sluice key`, or let anyone in with `auth: none`"
            )


def forbidden_new_keys(old: Config, new: Config, record: KeyRecord) -> list[str]:
    """Return a problem for each key that the new config adds and the record forbids.

    A forbidden key that the old config also lists is left out: a deploy may have brought it in, and
    it must not block every later change.
    """
    added = sorted(new.listed_keys.items() - old.listed_keys.items())
    return [
        record.why_rejected(key, tenant) for key, tenant in added if record.rejects(key, tenant)
    ]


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
