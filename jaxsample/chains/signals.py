"""SIGTERM, which schedulers send shortly before they kill a job."""

import signal
import threading
from typing import Any


class Termination:
    """While entered, SIGTERM only sets `is_requested`. On exit, the signal is raised again."""

    def __init__(self, is_enabled: bool = True) -> None:
        self.is_requested = False
        self._previous_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._is_enabled = (
            is_enabled
            and self._previous_handler != signal.SIG_IGN
            and threading.current_thread() is threading.main_thread()  # only it may set handlers
        )

    def _record_request(self, *signal_and_frame: Any) -> None:
        self.is_requested = True

    def __enter__(self) -> Termination:
        if self._is_enabled:
            signal.signal(signal.SIGTERM, self._record_request)
        return self

    def __exit__(self, *error: Any) -> None:
        if not self._is_enabled:
            return
        signal.signal(signal.SIGTERM, self._previous_handler)
        if self.is_requested:
            signal.raise_signal(signal.SIGTERM)
            if not callable(
                self._previous_handler
            ):  # a container's first process ignores the default action
                raise SystemExit(128 + signal.SIGTERM)
