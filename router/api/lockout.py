"""Finds the callers that an app's first key would lock out, before that key is in force."""

import asyncio
from collections import Counter
from collections.abc import Collection
from typing import Any

from router.errors import ApiError
from router.router import Router
from router.usage.database import LedgerError

LOOK_BACK_DAYS = 7  # long enough to see a weekly job
NAMES_SHOWN = 20


async def check_lockout(
    router: Router, args: Any, refuse: bool, given_key: Collection[str] = ()
) -> list[str]:
    """Return warnings that name the recent callers who will need a key under the config `args`.

    With no `args`, the change is a key for the tenants in `given_key`. If a caller's tenant would
    have no key at all, `refuse` makes that a 409.
    """
    if router.config.access.owners is not None or not router.usage:
        return []
    keyed = (await router.admin("tenants_with_keys", args)).body.get("tenants")
    if keyed is None:
        return []
    since = router.clock.unix_time - LOOK_BACK_DAYS * 86_400
    try:
        callers = Counter(await asyncio.to_thread(router.usage.keyless_callers, since))
    except LedgerError as error:
        return [f"callers with no key will get 401, and the ledger cannot name them: {error}"]
    have_one = {*keyed, *given_key}
    must_send = Counter({name: count for name, count in callers.items() if name in have_one})
    have_none = callers - must_send
    lately = f"have called without a key in the last {LOOK_BACK_DAYS} days"
    warnings = []
    if have_none:
        problem = f"these tenants {lately}, have none, and would get 401: {_named(have_none)}"
        if refuse:
            advice = "Give each a key in the config, or use --force to lock them out."
            message = f"Nothing was changed, as {problem}. {advice}"
            raise ApiError.of(409, "callers_locked_out", message)
        warnings.append(problem)
    if must_send:
        warnings.append(f"these tenants {lately}, and must now send theirs: {_named(must_send)}")
    return warnings


def _named(callers: Counter[str]) -> str:
    shown = [
        f"{name} ({count:,} request{'s' * (count != 1)})"
        for name, count in callers.most_common(NAMES_SHOWN)
    ]
    more = len(callers) - len(shown)
    return ", ".join(shown) + (f", and {more:,} more" if more else "")
