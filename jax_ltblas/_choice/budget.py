"""The time that tuning one problem may take."""

import concurrent.futures
import contextlib
import time
from collections.abc import Iterator


class Budget:
    """Runs from its creation, except while XLA compiles."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.compile_seconds = 0.0
        self._start = time.perf_counter()
        self._cancelled = False

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._start - self.compile_seconds

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def cancel(self) -> None:
        """Stops the thread that spends it, before or after its next compilation."""
        self._cancelled = True

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self._stop_if_cancelled()
        start = time.perf_counter()
        try:
            yield
        finally:
            self.compile_seconds += time.perf_counter() - start
        self._stop_if_cancelled()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled:
            raise concurrent.futures.CancelledError
