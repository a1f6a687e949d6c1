"""A checkpoint in a running job: locked, resumed and saved at intervals, on any hosts."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxsample.chains.checkpoint import identity, keys
from jaxsample.chains.checkpoint.directory import Directory
from jaxsample.chains.checkpoint.formats import Arrays, CheckpointError, Record
from jaxsample.chains.checkpoint.identity import Probe, Region
from jaxsample.chains.placement import Placement
from jaxsample.chains.result import warn

_MIN_SAVE_INTERVAL_SECONDS = 5.0
_MAX_SAVE_TIME_FRACTION = 1 / 40


class Saver:
    """Every host reads the directory and makes the same calls. Only the leader locks and writes."""

    def __init__(self, checkpoint: Any, interval: float | None, placement: Placement) -> None:
        self.directory, self.placement = Directory(checkpoint), placement
        self._requested_interval = interval
        self._interval = interval or _MIN_SAVE_INTERVAL_SECONDS
        self._saved_at = time.monotonic()
        self._saved_step = self._fingerprint_step = 0
        self._fingerprint: Arrays = {}
        self._is_failing = False

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, *error: Any) -> None:
        self.directory.release_lock()

    def _run_on_all_hosts(self, action: Callable[[], None]) -> None:
        """If it fails on one host it fails on all, since the others would wait forever."""
        try:
            action()
        except CheckpointError, OSError:
            self.placement.on_any_host(True)
            raise
        if self.placement.on_any_host(False):
            raise CheckpointError(
                f"Another host cannot use the checkpoint in {self.directory.path}. See its error."
            )

    def reject_differences(self, find_differing_keys: Callable[[], list[str]]) -> None:
        def check() -> None:
            if differences := dict.fromkeys(map(keys.describe_key, find_differing_keys())):
                raise CheckpointError(
                    f"The checkpoint in {self.directory.path} is from another run: it differs in "
                    f"{', '.join(differences)}. Repeat that call, or use a new directory."
                )

        self._run_on_all_hosts(check)

    def open(self) -> None:
        self._run_on_all_hosts(lambda: self.directory.open(self.placement.is_leader))
        self._saved_step = self.directory.step

    def check_facts(self, facts: Record) -> None:
        """Facts that the checkpoint predates are not compared."""
        stored = self.directory.manifest.get("facts", facts)
        self.reject_differences(lambda: [x for x in sorted(stored) if facts.get(x) != stored[x]])

    def begin(self, facts: Record, restart: bool = False) -> None:
        """Call this once the directory has been read and accepted."""
        self.placement.on_any_host(False)  # every host has read before the leader writes
        is_leader = self.placement.is_leader
        self._run_on_all_hosts(lambda: self.directory.begin(facts, restart) if is_leader else None)
        self._saved_step, self._saved_at = 0 if restart else self._saved_step, time.monotonic()

    @property
    def is_due(self) -> bool:
        """By this host's clock."""
        return time.monotonic() - self._saved_at > self._interval

    def has_saved(self, step: int) -> bool:
        return step == self._saved_step

    def update_fingerprint(
        self, step: int, probes: Mapping[str, Probe], visits: list[Any], is_last: bool
    ) -> None:
        """Compute it again whenever the run has doubled in length, and at its end.

        `visits` are trees of positions with leaves of shape (chains, draws, ...).
        """
        is_needed = self.placement.is_leader or self.placement.rows is not None
        if is_needed and (is_last or step >= 2 * self._fingerprint_step):
            like, region = (
                jax.tree.map(lambda x: x[0, 0], visits[0]),
                Region.from_positions(*visits),
            )
            self._fingerprint = identity.compute_model_fingerprint(probes, region, like)
            self._fingerprint_step = step

    def save(self, step: int, state: Arrays, outputs: Any, num_draws: int) -> None:
        """Consecutive failures give one warning."""
        start_time = time.monotonic()
        try:
            if self.placement.is_leader:
                self.directory.save(step, {**state, **self._fingerprint}, outputs, num_draws)
            self._is_failing = False
        except (OSError, ValueError) as error:  # TensorStore reports failed writes as ValueError
            if not self._is_failing:
                warn(
                    f"The checkpoint in {self.directory.path} could not be written "
                    f"({str(error).partition(' [')[0]}). Its last save is intact. Newer draws are "
                    "only in memory until a save succeeds."
                )
            self._is_failing = True
        self.placement.on_any_host(False)  # no host may exit before the leader has written
        self._saved_step, self._saved_at = step, time.monotonic()
        self._interval = self._requested_interval or max(
            _MIN_SAVE_INTERVAL_SECONDS, (self._saved_at - start_time) / _MAX_SAVE_TIME_FRACTION
        )
