from collections import deque


class Window:
    """A rate over the last `span` seconds, or over as many as there have been."""

    def __init__(self, span: float) -> None:
        self._span = span
        self._periods: deque[tuple[float, float]] = deque()
        self._seconds = self.amount = 0.0

    @property
    def rate(self) -> float:
        return self.amount / self._seconds if self._seconds else 0.0

    def add(self, seconds: float, amount: float) -> None:
        self._periods.append((seconds, amount))
        self._seconds += seconds
        while len(self._periods) > 1 and self._seconds - self._periods[0][0] >= self._span:
            self._seconds -= self._periods.popleft()[0]
        # Summed afresh, as a running total would never quite come back to 0.
        self.amount = sum(amount for _, amount in self._periods)
