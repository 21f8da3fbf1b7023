"""Moving averages: a single one, and one for each tenant in bounded memory."""

from collections import OrderedDict

REMEMBERED = 1024
# The weight of a new sample. Everyone's average sees many more of them, so it can be steadier.
TENANT_STEP, OVERALL_STEP = 0.1, 0.02


class Mean:
    """The plain mean at first, until a new sample would weigh less than `step`."""

    __slots__ = ("_least", "_samples", "_step", "value")

    def __init__(self, step: float) -> None:
        self.value, self._samples = 0.0, 0
        self._step, self._least = 1.0, step

    def add(self, sample: float) -> None:
        if self._step > self._least:
            self._samples += 1
            self._step = max(self._least, 1 / self._samples)
        self.value += self._step * (sample - self.value)


class TenantAverages:
    """A tenant that is new, or has been forgotten, is taken to be like all the others."""

    __slots__ = ("_by_tenant", "_overall")

    def __init__(self) -> None:
        self._by_tenant: OrderedDict[str, float] = OrderedDict()
        self._overall = Mean(OVERALL_STEP)

    def get(self, tenant: str) -> float | None:
        return self._by_tenant.get(tenant, self._overall.value) if self._by_tenant else None

    def add(self, tenant: str, sample: float) -> None:
        self._overall.add(sample)
        by_tenant = self._by_tenant
        own = by_tenant.get(tenant, sample)
        by_tenant[tenant] = own + TENANT_STEP * (sample - own)
        by_tenant.move_to_end(tenant)
        if len(by_tenant) > REMEMBERED:
            by_tenant.popitem(last=False)
