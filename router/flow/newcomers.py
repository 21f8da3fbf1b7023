"""Keeps a caller from winning more than one share by giving each request a new tenant name.

The first request under a name that the config does not list joins one flow, `NEWCOMERS`, which has
one tenant's share. Only policies and ranks see that flow. Limits, bills and metrics keep the name.

Real tenants must not pay for this, and what marks them is that they come back. So each name that
comes back earns a pass, with which one first request gets a flow of its own. A crowd of real
tenants thus lets itself in, while names that are used once soon run out of passes.
"""

from collections import OrderedDict

from router.flow.ticket import Ticket

NEWCOMERS = "(newcomers)"
MAX_PASSES = 8  # a model starts with this many, and saves no more
# The most names that are remembered. One that has been forgotten is new again.
MAX_SEEN_ONCE = 4096
MAX_RETURNED = 32_768


class Newcomers:
    """Remembers the unlisted tenant names that one model has seen."""

    def __init__(self) -> None:
        # Names that have come back are kept apart, so that made-up ones cannot push them out.
        self.returned: OrderedDict[str, None] = OrderedDict()
        self._seen_once: OrderedDict[str, None] = OrderedDict()
        self.waiting: OrderedDict[str, Ticket] = OrderedDict()  # in `NEWCOMERS`, by true name
        self._passes = MAX_PASSES

    def meet(self, name: str) -> tuple[str, Ticket | None]:
        """Note a request under a name that is not in `returned`.

        Returns the request's flow, and any waiting request that has now earned a flow of its own.
        """
        if name not in self._seen_once:
            _remember(self._seen_once, name, MAX_SEEN_ONCE)
            if not self._passes:
                return NEWCOMERS, None
            self._passes -= 1
            return name, None
        del self._seen_once[name]
        _remember(self.returned, name, MAX_RETURNED)
        if self.waiting:
            return name, self.waiting.pop(name, None) or self.waiting.popitem(last=False)[1]
        self._passes = min(self._passes + 1, MAX_PASSES)
        return name, None


def _remember(names: OrderedDict[str, None], name: str, most: int) -> None:
    names[name] = None
    if len(names) > most:
        names.popitem(last=False)
