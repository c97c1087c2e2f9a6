"""Tells a frozen worker from a slow one, and from a build that was suspended as a whole."""

from collections.abc import Mapping

FROZEN_SECONDS = 30


class Watchdog:
    """Counts checks and not seconds, since a clock runs on while the whole build is suspended."""

    def __init__(self) -> None:
        self._unchanged: dict[str, tuple[object, int]] = {}

    def frozen(self, readings: Mapping[str, object]) -> list[str]:
        """The workers whose readings have stopped changing. Call it at most once a second."""
        earlier, self._unchanged = self._unchanged, {}
        for worker, reading in readings.items():
            last, checks = earlier.get(worker, (None, 0))
            self._unchanged[worker] = reading, checks + 1 if reading == last else 0
        return [name for name, (_, checks) in self._unchanged.items() if checks >= FROZEN_SECONDS]
