"""Measures the wall time of a command by phase."""

import time
from collections import defaultdict
from collections.abc import Callable

PHASES = ("start_up", "compiling", "steps", "validation", "saving", "exit")


class Stopwatch:
    """Adds up time by phase. `lap` assigns the time since the previous `lap` to a phase.

    Args:
        synchronize: Called before the clock is read, for example to wait for the GPU.
    """

    def __init__(self, synchronize: Callable[[], None] = lambda: None) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._synchronize, self._last = synchronize, time.perf_counter()

    def lap(self, phase: str) -> None:
        self._synchronize()
        before, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - before

    def take(self) -> dict[str, float]:
        """Returns the seconds by phase since the last call, and resets them."""
        taken, self.seconds = dict(self.seconds), defaultdict(float)
        return taken


class CommandClock:
    """Combines the driver's clock with the seconds that the workers report."""

    def __init__(self, began: float | None = None) -> None:
        """`began` is a value of `time.monotonic`. The default is now."""
        self._began = time.monotonic() if began is None else began
        self._first: float | None = None
        self._last = self._began
        self._reported: dict[str, float] = defaultdict(float)

    def add(self, seconds: dict[str, float]) -> None:
        """Adds the seconds by phase of one report."""
        self._last = time.monotonic()
        if self._first is None:  # Everything before the first report is start-up.
            self._first = self._last
            return
        for phase, value in seconds.items():
            self._reported[phase] += value

    def breakdown(self) -> dict[str, float]:
        """Returns the seconds by phase. They add up to the wall time so far."""
        now, reported = time.monotonic(), sum(self._reported.values())
        if self._first is None:
            return dict.fromkeys(PHASES, 0.0) | {"start_up": now - self._began}
        # Trials that run in parallel report more seconds than have passed.
        scale = min((self._last - self._first) / reported, 1) if reported else 0
        seconds = {phase: scale * self._reported[phase] for phase in PHASES}
        # Time that no worker reports was spent starting workers, at first or after a failure.
        seconds["start_up"] += self._last - self._began - sum(seconds.values())
        return seconds | {"exit": now - self._last}
