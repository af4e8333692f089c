"""Progress, the time limit and Ctrl-C, for any of the searches."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


class _OutOfTime(Exception):
    pass


class Clock:
    """Shows progress, and ends a search at its time limit or on Ctrl-C, keeping what it has."""

    def __init__(self, limit: float | None) -> None:
        self.start, self.limit = time.monotonic(), limit
        self.stopped: str | None = None
        self._bars: list[tqdm] = []

    @contextmanager
    def running(self, label: str, unit: str, total: int | None = None) -> Iterator[None]:
        bar = tqdm(desc=label, unit=unit, total=total, disable=None, delay=1, leave=False)
        self._bars.append(bar)
        try:
            yield
        except KeyboardInterrupt:
            self.stopped = "interrupted"
        except _OutOfTime:
            self.stopped = self.stopped or "time limit"
        finally:
            self._bars.pop().close()

    def tick(self, done: int = 0) -> None:
        self._bars[-1].update(done)
        if self.stopped or (self.limit is not None and self.elapsed > self.limit):
            raise _OutOfTime

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start
