"""The progress bar, and the estimate of a run's time."""

import sys
import time
from typing import Any

from tqdm.auto import tqdm

from jaxsample.chains.result import get_acceptance_rates

_DELAY_SECONDS, LONG_RUN_SECONDS = 2.0, 60.0


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class ProgressBar:
    """`is_requested=None` shows it on long runs in a terminal or a notebook."""

    def __init__(self, total: int, done: int, is_requested: bool | None) -> None:
        is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
        is_terminal = is_open and getattr(sys.stderr, "isatty", bool)()
        is_shown = (
            is_terminal or "ipykernel" in sys.modules if is_requested is None else is_requested
        )
        self._is_requested, self._start_time = is_requested, time.monotonic()
        self.needs_estimate = self._needs_forecast = is_open and is_requested is not False
        self._bar = tqdm(
            total=total,
            initial=min(done, total),
            unit="step",
            miniters=0,
            delay=0 if is_requested else _DELAY_SECONDS,
            disable=not (is_open and is_shown),
        )

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.close()

    def report_estimate(self, remaining_seconds: float, advice: str) -> None:
        """Print it once: if progress was requested, or in a log too if the run is long."""
        total = time.monotonic() - self._start_time + remaining_seconds
        is_long = total > LONG_RUN_SECONDS
        if self.needs_estimate and (is_long or self._is_requested):
            message = f"Estimated time: {_format_duration(total)}, warmup included."
            tqdm.write(f"{message} {advice}" if is_long else message, file=sys.stderr)
            self.needs_estimate = False

    def report_forecast(self, remaining_seconds: float | None) -> None:
        """Print a rough estimate once, if the run is long. `report_estimate` still follows."""
        total = time.monotonic() - self._start_time + (remaining_seconds or 0)
        if remaining_seconds and self._needs_forecast and total > LONG_RUN_SECONDS:
            message = f"Estimated time: roughly {_format_duration(total)}, warmup included."
            tqdm.write(f"{message} Adaptation can change it several times over.", file=sys.stderr)
            self._needs_forecast = False

    def restart_clock(self) -> None:
        """Exclude stages that took no steps from the estimate of the remaining time."""
        if not self._bar.disable:
            self._bar.last_print_t = time.time()

    def advance(self, steps: int, stage: str, stats: dict[str, Any]) -> None:
        if self._bar.disable:
            return
        rates = get_acceptance_rates(stats)
        if rates is not None and rates.size:
            self._bar.set_postfix_str(f"acceptance {rates.mean():.2f}", refresh=False)
        self._bar.set_description(stage, refresh=False)
        self._bar.update(steps)
