"""Run one call at a time in a background thread."""

from collections.abc import Callable
from concurrent import futures
from typing import Any


class Background:
    """A `with` block ends only when the last call has."""

    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1)
        self._running: futures.Future[Any] | None = None

    def start(self, work: Callable[..., Any], *arguments: Any) -> None:
        """Wait for the last call, and start this one."""
        self.wait()
        self._running = self._thread.submit(work, *arguments)

    def wait(self) -> Any:
        """Return or raise what the last call did. None if that has been taken already."""
        running, self._running = self._running, None
        return running.result() if running else None

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        self._thread.shutdown()
        if failure is None:
            self.wait()
