from collections import Counter, defaultdict


class Meter:
    """Adds up what batches cost to prepare: seconds by stage, and rows and bytes by feature tier."""

    def __init__(self, **seconds: float) -> None:
        self.seconds = defaultdict(float, seconds)
        self.traffic: Counter[str] = Counter()

    def add(self, other: "Meter") -> None:
        self.traffic.update(other.traffic)
        for stage, spent in other.seconds.items():
            self.seconds[stage] += spent

    def take(self) -> "Meter":
        """Returns the totals so far, and starts again from 0."""
        totals = Meter()
        totals.add(self)
        self.seconds.clear()
        self.traffic.clear()
        return totals
