"""A process's emulated clock, and its count of calls.

Emulating takes longer than the device would. So the clock advances by each call's latency, and by the real time that
the program spends outside the emulator.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

RECENT_S = 2.0


@dataclass(slots=True)
class Period:
    """What happened between two snapshots."""

    started_s: float
    clock_s: float = 0.0
    calls: Counter[Hashable] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)


class Ledger:
    """Keeps the clock and the counts. As a context manager, it marks time spent in the emulator, on any thread."""

    def __init__(self, now_s: Callable[[], float] = time.monotonic) -> None:
        self._now_s = now_s
        self._lock = threading.Lock()
        self._inside = 0
        """This counts the calls that are in the emulator now."""
        self._outside_since_s: float | None = None
        self._periods = deque([Period(now_s())])
        self.clock_s = 0.0
        self.outcomes: Counter[str] = Counter()

    def _advance(self, elapsed_s: float) -> None:
        self.clock_s += elapsed_s
        self._periods[-1].clock_s += elapsed_s

    def _count_time_outside(self) -> None:
        now_s = self._now_s()
        if not self._inside and self._outside_since_s is not None:
            self._advance(now_s - self._outside_since_s)
        self._outside_since_s = now_s if self.outcomes else None  # The clock starts with the first call.

    def __enter__(self) -> None:
        with self._lock:
            self._count_time_outside()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._count_time_outside()
            self._inside -= 1

    def add(self, program: Hashable, outcome: str, latency_s: float | None) -> None:
        """Count one call. A call without a latency never reached the device."""
        with self._lock:
            period = self._periods[-1]
            self.outcomes[outcome] += 1
            period.outcomes[outcome] += 1
            if latency_s is not None:
                period.calls[program] += 1
                self._advance(latency_s)

    def close_period(self) -> tuple[Period, float, dict[str, int]]:
        """Return the last few seconds as one period, with the clock and the outcomes since the start."""
        with self._lock:
            self._count_time_outside()
            now_s = self._now_s()
            self._drop_old_periods(now_s)
            recent = Period(self._periods[0].started_s)
            for period in self._periods:
                recent.clock_s += period.clock_s
                recent.calls += period.calls
                recent.outcomes += period.outcomes
            latest = self._periods[-1]
            if latest.clock_s or latest.outcomes:
                self._periods.append(Period(now_s))
            return recent, self.clock_s, dict(self.outcomes)

    def _drop_old_periods(self, now_s: float) -> None:
        periods = self._periods
        while len(periods) > 1 and now_s - periods[1].started_s >= RECENT_S:
            # During a long call the clock stands still, so the figures of the calls before it stay.
            if self._inside and not any(later.calls for later in list(periods)[1:]):
                break
            periods.popleft()
