"""Moving averages: a single one, and one for each tenant in bounded memory."""

from collections import OrderedDict

MAX_TENANTS = 1024  # beyond this, the tenant that was updated longest ago is forgotten
# The weight of a new sample. The overall average sees many more samples, so it can be steadier.
TENANT_STEP = 0.1
OVERALL_STEP = 0.02


class Mean:
    """An exponential moving average, in which a new sample has the weight `step`.

    The first few samples are averaged plainly, so that the starting value of 0 does not bias it.
    """

    __slots__ = ("_min_step", "_samples", "_step", "value")

    def __init__(self, step: float) -> None:
        self.value = 0.0
        self._samples = 0
        self._step = 1.0
        self._min_step = step

    def add(self, sample: float) -> None:
        if self._step > self._min_step:
            self._samples += 1
            self._step = max(self._min_step, 1 / self._samples)
        self.value += self._step * (sample - self.value)


class TenantAverages:
    """A moving average of some quantity for each recent tenant, and one over all tenants."""

    __slots__ = ("_by_tenant", "_overall")

    def __init__(self) -> None:
        self._by_tenant: OrderedDict[str, float] = OrderedDict()
        self._overall = Mean(OVERALL_STEP)

    def get(self, tenant: str) -> float | None:
        """Return the tenant's average, or the overall one for a tenant that is not known.

        Return None until there has been a sample.
        """
        return self._by_tenant.get(tenant, self._overall.value) if self._by_tenant else None

    def add(self, tenant: str, sample: float) -> None:
        self._overall.add(sample)
        by_tenant = self._by_tenant
        average = by_tenant.get(tenant, sample)
        by_tenant[tenant] = average + TENANT_STEP * (sample - average)
        by_tenant.move_to_end(tenant)
        if len(by_tenant) > MAX_TENANTS:
            by_tenant.popitem(last=False)

    def set(self, tenant: str, average: float) -> None:
        """Replace a tenant's average with one that is known by other means."""
        self.add(tenant, average)
        self._by_tenant[tenant] = average
