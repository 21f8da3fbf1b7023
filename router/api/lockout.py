"""Finds the callers that an app's first key would lock out, before that key is in force."""

import asyncio
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from router.errors import ApiError
from router.router import Router
from router.usage.database import LedgerError

LOOK_BACK_DAYS = 7  # long enough to see a weekly job
NAMES_SHOWN = 20


class Lockout(NamedTuple):
    """What to say of the recent callers who have sent no key."""

    problem: str = ""  # names those whose tenant would have none
    notice: str = ""  # names the rest

    @property
    def warnings(self) -> list[str]:
        return [line for line in self if line]

    def refusal(self, other_problem: str = "") -> ApiError:
        advice = (
            "Give each a key first: under `auth: none`, keys can be handed out before they count. "
            "Or use --force to lock them out."
        )
        message = f"Nothing was changed, as {self.problem}. {advice}\n{other_problem}"
        return ApiError.of(409, "callers_locked_out", message.strip())


async def find_lockout(router: Router, args: Any, given_key: Collection[str] = ()) -> Lockout:
    """Find whom the config `args` would lock out, or with no `args`, a key for `given_key`."""
    if router.config.access.owners is not None or not router.usage:
        return Lockout()
    keyed = (await router.admin("tenants_with_keys", args)).body.get("tenants")
    if keyed is None:
        return Lockout()
    since = router.clock.unix_time - LOOK_BACK_DAYS * 86_400
    try:
        callers = Counter(await asyncio.to_thread(router.usage.keyless_callers, since))
    except LedgerError as error:
        return Lockout(notice=f"callers with no key get 401; the ledger cannot name them: {error}")
    have_one = {*keyed, *given_key}
    must_send = Counter({name: count for name, count in callers.items() if name in have_one})
    have_none = callers - must_send
    lately = f"have called without a key in the last {LOOK_BACK_DAYS} days"
    problem = f"these tenants {lately}, have none, and would get 401: {_named(have_none)}"
    notice = f"these tenants {lately}, and must now send theirs: {_named(must_send)}"
    return Lockout(problem if have_none else "", notice if must_send else "")


def _named(callers: Counter[str]) -> str:
    shown = [
        f"{name} ({count:,} request{'s' * (count != 1)})"
        for name, count in callers.most_common(NAMES_SHOWN)
    ]
    more = len(callers) - len(shown)
    return ", ".join(shown) + (f", and {more:,} more" if more else "")
