"""The host loop: compiled chunks, with progress, checkpoints and signals between them."""

import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample._core.checks import check_memory, check_scalar
from jaxsample.chains.checkpoint import Arrays, keys
from jaxsample.chains.checkpoint.digests import Digest, compute_digest, compute_row_digest
from jaxsample.chains.checkpoint.formats import number_leaves
from jaxsample.chains.checkpoint.identity import Probe, find_changed_probes
from jaxsample.chains.checkpoint.migrations import version1
from jaxsample.chains.checkpoint.probes import create_transform_probe
from jaxsample.chains.checkpoint.saver import Saver
from jaxsample.chains.core import StepRange, Sums
from jaxsample.chains.engine import Chains, Engine, count_bytes
from jaxsample.chains.placement import unwrap_keys, wrap_keys
from jaxsample.chains.progress import ProgressBar
from jaxsample.chains.result import RunResult, add_diverging_flag, differs_by_chain, warn
from jaxsample.chains.schedule import Schedule, check_length
from jaxsample.chains.signals import Termination

# Each chunk allocates new buffers for the chains, so large states get longer chunks.
_CHUNK_SECONDS, _SECONDS_PER_BYTE, _MAX_CHUNK_SECONDS = 0.4, 3e-8, 4.0
_FIRST_CHUNK_STEPS, _MIN_TIMED_SECONDS = 8, 0.2


class Options(NamedTuple):
    progress: bool | None = None
    checkpoint: Any = None
    checkpoint_seconds: float | None = None


class Tuner:
    """Supplies the sampler and its chains. If it has stages of its own, they are the warmup."""

    has_stages = False
    advice = "To shorten it, lower num_draws, thin or num_chains."

    @property
    def sampler(self) -> Any:
        raise NotImplementedError

    @property
    def positions(self) -> Any:
        """Where the chains are before `start`: one row, or one for each."""
        raise NotImplementedError

    @property
    def is_tuned(self) -> bool:
        return True

    def collect_facts(self, digest: Digest) -> dict[str, Any]:
        """What a checkpoint's run must have in common with this one, by `checkpoint.keys`."""
        raise NotImplementedError

    def create_probes(self) -> dict[str, Probe]:
        """The functions that define the run, by their keys in `checkpoint.keys`."""
        raise NotImplementedError

    def tune(self) -> None:
        """Run one stage. If it is interrupted, `save` still returns the previous stage."""

    def estimate_seconds(self, num_steps: int) -> float | None:
        """Of the remaining stages and `num_steps` steps, if that is known before they run."""
        return None

    def forecast_seconds(self, num_steps: int) -> float | None:
        """A rough `estimate_seconds`, from the stages so far, where adaptation sets the lengths."""
        return None

    def inspect_chunk(self, span: StepRange, stats: dict[str, np.ndarray]) -> None:
        """Raise an error if the statistics of `span` reveal bad input."""

    def start(self) -> Chains:
        """Load the sampler into the engine, and start its chains."""
        raise NotImplementedError

    def save(self) -> Arrays:
        return {}

    def restore(self, saved: Arrays) -> bool:
        """Restore what `save` returned. False means that warmup has to restart."""
        return True

    def restore_states(self, saved: Arrays, like: Any) -> Any:
        """The chains' states, given `like`, which came from `start`."""
        leaves = [saved[name] for name in number_leaves(like, keys.STATE_LEAF_PREFIX)]
        return wrap_keys(jax.tree.unflatten(jax.tree.structure(like), leaves), like)


class _Progress(NamedTuple):
    """Replaced in one assignment, so that Ctrl-C cannot leave it half updated."""

    step: int  # a tuner's stages count as warmup steps
    chains: Chains  # empty until the tuner has finished


class _TerminationRequested(Exception):
    """SIGTERM arrived during a tuner's stage."""


def _get_sum_key(field: str) -> str:
    return keys.SUM_PREFIX + keys.encode_statistic(field)


def check_draws_fit(draw_shapes: Any, schedule: Schedule, devices: Sequence[Any] = ()) -> None:
    """`one_draw` has the shapes of one draw of one chain. Draws go to the host, or to `devices`."""
    check_memory(
        f"{schedule.num_chains:,} x {schedule.num_draws:,} draws",
        count_bytes(draw_shapes) * schedule.num_chains * schedule.num_draws,
        "Use fewer draws with a larger `thin`, or keep less of each draw with `transform`.",
        devices,
    )
    check_length(schedule)


class HostLoop:
    def __init__(self, engine: Engine, tuner: Tuner, schedule: Schedule, options: Options) -> None:
        self.engine, self.tuner, self.schedule, self.options = engine, tuner, schedule, options
        self.placement = engine.placement
        self.sampling_seconds = 0.0
        self.at = _Progress(0, [])
        self._first_positions: Any = None  # after warmup
        self.saver: Saver | None = None
        if options.checkpoint_seconds is not None:
            check_scalar("checkpoint_seconds", options.checkpoint_seconds, above=0)
        if options.checkpoint is not None:
            self.saver = Saver(options.checkpoint, options.checkpoint_seconds, self.placement)
        position = jax.tree.map(lambda x: x[0], tuner.positions)
        check_memory(
            f"The states of {schedule.num_chains:,} chains",
            2 * count_bytes(position) * schedule.num_chains / jax.process_count(),  # old and new
            "Use fewer chains, or more devices.",
            self.placement.local_devices,
        )

    def _start_chains(self) -> Chains:
        """Start the chains, and allocate the arrays for their draws."""
        chains = self.tuner.start()
        draw, stats, _ = self.engine.draw_shapes(chains)
        draw_shapes = draw, dict.fromkeys(stats.names, jax.ShapeDtypeStruct((), np.float32))
        check_draws_fit(draw_shapes, self.schedule)
        leading_shape = self.schedule.num_chains, self.schedule.num_draws
        self.kept = jax.tree.map(
            lambda x: np.empty((*leading_shape, *x.shape), x.dtype), draw_shapes
        )
        return chains

    @cached_property
    def _probes(self) -> dict[str, Probe]:
        return {**self.tuner.create_probes(), **create_transform_probe(self.engine.transform)}

    def _get_draws(self, step: int) -> Any:
        """The draws up to `step`, or None if there are none."""
        count = self.schedule.draws_by(step)
        return jax.tree.map(lambda x: x[:, :count], self.kept[0]) if count else None

    def _resume(self, saver: Saver) -> _Progress | None:
        """None if the run has to restart."""
        directory, engine, tuner = saver.directory, self.engine, self.tuner
        position = jax.tree.map(lambda x: x[0], tuner.positions)
        call = version1.ResumingCall(
            self._probes,
            position,
            engine.transform,
            engine.given_key,
            lambda: engine.fetch(tuner.start()),
        )
        saved = version1.migrate_state(saver, directory.read_state(), call)
        saver.reject_differences(lambda: find_changed_probes(self._probes, saved, position))
        if not tuner.restore(saved):
            warn(
                f"The checkpoint in {directory.path} stopped in the warmup of an earlier release, "
                "and holds no draws. Warmup starts again."
            )
            return None
        if not tuner.is_tuned:
            return _Progress(directory.step, [])
        like = engine.fetch(self._start_chains())
        directory.read_draws(self.kept)
        state, names = tuner.restore_states(saved, like.state), like.sums.names
        sums = np.zeros_like(like.sums.values)
        for index, name in enumerate(names):
            sums[:, index] = saved.get(_get_sum_key(name), 0)
        return _Progress(directory.step, engine.adopt(state, Sums(sums, names)))

    def _collect_facts(self, digest: Digest) -> dict[str, Any]:
        return self.tuner.collect_facts(digest) | {
            keys.DIGEST_KIND: keys.ROW_DIGEST,
            keys.KEY_DIGEST: compute_digest(self.engine.given_key),
            keys.NUM_CHAINS: self.schedule.num_chains,
            keys.NUM_DRAWS: None,  # a larger one extends the run
            keys.NUM_WARMUP_STEPS: self.schedule.num_warmup,
            keys.THIN: self.schedule.thin,
        }

    def _open(self, saver: Saver) -> None:
        saver.open()
        collect_facts = cache(self._collect_facts)
        saver.check_facts(collect_facts(version1.select_digest(saver.directory.manifest)))
        resumed = self._resume(saver) if saver.directory.step else self.at
        saver.begin(collect_facts(compute_row_digest), restart=resumed is None)
        self.at = resumed or self.at

    def _save(self, is_last: bool = False) -> None:
        step, chains = self.at
        if not self.saver or self.saver.has_saved(step):
            return
        state, positions, kept = self.tuner.save(), self.tuner.positions, None
        if chains:
            carry, kept = self.engine.fetch(chains), self.kept
            sums = {_get_sum_key(name): total for name, total in carry.sums.by_name().items()}
            state = {
                **state,
                **number_leaves(unwrap_keys(carry.state), keys.STATE_LEAF_PREFIX),
                **sums,
            }
            positions = carry.state.position
        visits = [jax.tree.map(lambda x: x[:, None], positions)]
        if self.engine.transform is None and (draws := self._get_draws(step)) is not None:
            visits.append(draws)
        self.saver.update_fingerprint(step, self._probes, visits, is_last)
        self.saver.save(step, state, kept, self.schedule.draws_by(step))

    def _run_stages(self, bar: ProgressBar, termination: Termination) -> None:
        def on_chunk_end(stats: dict[str, np.ndarray]) -> None:
            bar.advance(0, f"warmup, stage {self.at.step + 1}", stats)
            if self.saver and self.placement.on_any_host(termination.is_requested):
                raise _TerminationRequested

        self.engine.after_chunk = on_chunk_end
        last, num_steps = self.schedule.num_warmup, self.schedule.num_draws * self.schedule.thin
        if bar.needs_estimate and (seconds := self.tuner.estimate_seconds(num_steps)):
            bar.report_estimate(seconds, self.tuner.advice)
        try:
            while not self.tuner.is_tuned:
                on_chunk_end({})
                self.tuner.tune()
                if not self.tuner.is_tuned:
                    bar.report_forecast(self.tuner.forecast_seconds(num_steps))
                    self.at = _Progress(max(0, min(self.at.step + 1, last - 1)), [])
                    if self.saver and self.placement.on_any_host(self.saver.is_due):
                        self._save()
        except _TerminationRequested:
            termination.is_requested = True
            return
        finally:
            self.engine.after_chunk = None  # a cycle would keep the arrays alive
        self.at = _Progress(last if self.tuner.has_stages else 0, self._start_chains())

    def _plan_next_chunk(self, length: int) -> StepRange:
        step, (_, _, num_warmup, thin) = self.at.step, self.schedule
        if step < num_warmup:
            length = min(length, num_warmup - step)
            return StepRange(step, step + length, step, length)
        draw_limit = self.schedule.draws_by(step) + self.engine.get_max_chunk_draws(self.at.chains)
        stop = min(step + length, num_warmup + draw_limit * thin, self.schedule.num_steps)
        return StepRange(step, stop, num_warmup, thin)

    def _run_chunk(self, span: StepRange, is_learning: bool) -> dict[str, np.ndarray]:
        is_warmup = span.start < self.schedule.num_warmup
        if not is_warmup and self._first_positions is None:
            self._first_positions = self.engine.fetch(self.at.chains).state.position
        chains, (draws, means, _) = self.engine.advance(self.at.chains, span, is_learning)
        out = draws, means.by_name()
        self.tuner.inspect_chunk(span, out[1])
        if not is_warmup:
            for whole, part in zip(*map(jax.tree.leaves, (self.kept, out)), strict=True):
                whole[:, span.draws] = part
        self.at = _Progress(span.stop, chains)
        return out[1]

    def _run_chunks(self, bar: ProgressBar, termination: Termination) -> None:
        length, must_stop = _FIRST_CHUNK_STEPS, False
        learns = getattr(self.tuner.sampler, "learns_in_warmup", False)
        size = count_bytes(unwrap_keys(self.at.chains))
        target_seconds = min(_CHUNK_SECONDS + _SECONDS_PER_BYTE * size, _MAX_CHUNK_SECONDS)
        first_step = self.at.step
        while self.at.step < self.schedule.num_steps and not must_stop:
            span, start_time = self._plan_next_chunk(length), time.monotonic()
            is_warmup = span.start < self.schedule.num_warmup
            stats = self._run_chunk(span, is_warmup and learns)
            seconds, steps = time.monotonic() - start_time, span.stop - span.start
            self.sampling_seconds += 0 if is_warmup else seconds
            bar.advance(steps, "warmup" if is_warmup else "sampling", stats)
            if span.start > first_step and (seconds > _MIN_TIMED_SECONDS or steps < length):
                remaining = self.schedule.num_steps - span.stop
                bar.report_estimate(remaining * seconds / steps, self.tuner.advice)
            # A first chunk's time is mostly compilation, so lengths fall by half at most.
            next_length = np.clip(
                steps * target_seconds / max(seconds, 1e-4), steps // 2 or 1, 2**30
            )
            is_due = self.saver is not None and self.saver.is_due
            # Hosts have clocks and signals of their own, but must make the same calls.
            by_host = self.placement.gather(int(next_length), is_due, termination.is_requested)
            length, must_stop = int(by_host[:, 0].min()), bool(by_host[:, 2].any())
            if by_host[:, 1].any():
                self._save(is_last=self.at.step >= self.schedule.num_steps)
        termination.is_requested |= must_stop

    def _sample(self) -> None:
        is_shown = self.options.progress if self.placement.is_leader else False
        skipped = self.schedule.num_warmup * self.tuner.has_stages
        total, done = self.schedule.num_steps - skipped, max(0, self.at.step - skipped)
        with (
            Termination(self.saver is not None) as termination,
            ProgressBar(total, done, is_shown) as bar,
        ):
            try:
                if not self.at.chains:
                    self._run_stages(bar, termination)
                    bar.restart_clock()
                if self.at.chains:
                    self._run_chunks(bar, termination)
            except KeyboardInterrupt:
                if not self.schedule.draws_by(self.at.step):
                    raise
            self._save(is_last=True)
        if not self.schedule.draws_by(self.at.step):  # the user's handler returned from SIGTERM
            raise SystemExit(128 + signal.SIGTERM)

    def run(self) -> RunResult:
        with ExitStack() as stack:
            if self.saver:
                self._open(stack.enter_context(self.saver))
            was_sampling = self.schedule.draws_by(self.at.step) > 0
            self._sample()
        count = min(self.schedule.draws_by(self.at.step), self.schedule.num_draws)
        is_complete = count == self.schedule.num_draws
        if not is_complete:
            warn(
                f"Interrupted: the result holds {count} of {self.schedule.num_draws} draws a chain."
            )
        draws, stats = jax.tree.map(lambda x: x[:, :count], self.kept)
        state = self.engine.fetch(self.at.chains).state
        # After a resumption, only the draws can tell what the chains did before it.
        has_moved = None
        if not was_sampling:
            has_moved = differs_by_chain(self._first_positions, state.position)
        elif self.engine.transform is not None:
            has_moved = np.ones(self.schedule.num_chains, bool)
        is_transformed, thin = self.engine.transform is not None, self.schedule.thin
        return RunResult(
            draws, add_diverging_flag(stats), state, thin, is_complete, has_moved, is_transformed
        )
