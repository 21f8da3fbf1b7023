"""A moving average for each tenant, in bounded memory."""

from collections import OrderedDict

REMEMBERED = 1024
# The weight of a new sample. Everyone's average sees many more of them, so it can be steadier.
TENANT_STEP, OVERALL_STEP = 0.1, 0.02


class TenantAverages:
    """A tenant that is new, or has been forgotten, is taken to be like all the others."""

    __slots__ = ("_by_tenant", "_overall", "_samples")

    def __init__(self) -> None:
        self._by_tenant: OrderedDict[str, float] = OrderedDict()
        self._overall: float | None = None
        self._samples = 0

    def get(self, tenant: str) -> float | None:
        return self._by_tenant.get(tenant, self._overall)

    def add(self, tenant: str, sample: float) -> None:
        self._samples += 1
        overall = self._overall or 0.0
        self._overall = overall + max(OVERALL_STEP, 1 / self._samples) * (sample - overall)
        own = self._by_tenant.get(tenant, sample)
        self._by_tenant[tenant] = own + TENANT_STEP * (sample - own)
        self._by_tenant.move_to_end(tenant)
        if len(self._by_tenant) > REMEMBERED:
            self._by_tenant.popitem(last=False)
