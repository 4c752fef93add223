"""Run calls in background threads, a bounded number at a time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Background:
    """Runs up to `threads` calls at once. A `with` block ends only when all have, also after an error or Ctrl-C.

    No call is queued, so at most `threads` calls' arguments are held. A call's error is raised by whichever of
    `start`, `wait` and the block's end waits for it.
    """

    def __init__(self, threads: int = 1) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        self._running: deque[Future[Any]] = deque()

    def start(self, work: Callable[..., Any], *arguments: Any) -> None:
        """Start a call, after waiting for the oldest if every thread has one."""
        if len(self._running) == self._threads:
            self._running.popleft().result()
        self._running.append(self._pool.submit(work, *arguments))

    def wait(self) -> Any:
        """Wait for all calls, and return the last one's result. None if that has been taken already."""
        result = None
        while self._running:
            result = self._running.popleft().result()
        return result

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        self._pool.shutdown()
        if failure is None:
            self.wait()
