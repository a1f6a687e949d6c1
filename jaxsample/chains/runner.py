"""`run`: chains of any sampler that has `init` and `step`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsample._core.checks import check_devices, check_key, convert_position, is_tracing
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.meshes import RowSplit
from jaxsample._core.pytree import pytree, static
from jaxsample._core.snapshots import Snapshot, snapshot_function, snapshot_kernels
from jaxsample.base import SeededSampler
from jaxsample.chains.checkpoint import keys
from jaxsample.chains.checkpoint.digests import Digest
from jaxsample.chains.checkpoint.identity import Probe, list_floats
from jaxsample.chains.checkpoint.probes import (
    compute_position_facts,
    create_sampler_probes,
    infer_draw_shapes,
)
from jaxsample.chains.core import PartitionedTree, StepRange
from jaxsample.chains.engine import Chains, Engine
from jaxsample.chains.host import HostLoop, Options, Tuner, check_draws_fit
from jaxsample.chains.placement import make_key_portable, use_chain_mesh
from jaxsample.chains.pure import PureEngine, collect_result
from jaxsample.chains.result import RunResult, warn
from jaxsample.chains.schedule import Schedule, make_schedule


@pytree
class _SamplerSnapshot:
    """What the methods of a user's sampler compute now."""

    init: Snapshot
    step: Snapshot
    learn: Snapshot | None
    learns_in_warmup: bool = static()


def _call_method(name: str, sampler: Any, *args: Any) -> Any:
    return getattr(sampler, name)(*args)


def _take_step(sampler: Any, key: Array, state: Any) -> tuple[Any, Any]:
    """`info` may be any object, but a trace returns only pytrees of numbers."""
    state, info = sampler.step(key, state)
    info = getattr(info, "__dict__", info) if jax.tree_util.all_leaves([info]) else info
    return state, jax.tree.map(lambda x: x if isinstance(x, Array | int | float) else None, info)


def _snapshot_sampler(sampler: Any, position: Any, key: Array) -> Any:
    if (
        hasattr(sampler, "check_run")
        or isinstance(sampler, SeededSampler)
        or RowSplit.find(sampler)
    ):
        return snapshot_kernels(sampler, position, refresh=True)

    init = snapshot_function(Partial(_call_method, "init", sampler), position, key)
    state, learns = jax.eval_shape(init, position, key), getattr(sampler, "learns_in_warmup", False)
    step = snapshot_function(Partial(_take_step, sampler), key, state)
    learn = snapshot_function(Partial(_call_method, "learn", sampler), state) if learns else None
    return _SamplerSnapshot(init, step, learn, bool(learns))


class _FixedSampler(Tuner):
    def __init__(self, engine: Engine, sampler: Any, position: Any, num_warmup: int) -> None:
        self.engine, self._original, self.position = engine, sampler, position
        self.key, self.transform = engine.given_key, engine.transform
        if not hasattr(sampler, "check_run"):
            self._init_eagerly()
        self._sampler = _snapshot_sampler(sampler, position, make_key_portable(self.key))
        if hasattr(sampler, "check_run"):  # it replaces the eager init, which compiles
            self._sampler.check_run(position, num_warmup)

    def _init_eagerly(self) -> Any:
        """An eager init lets the sampler check concrete values, which it cannot do under jit."""
        return self._original.init(self.position, self.key)

    @property
    def sampler(self) -> Any:
        return self._sampler

    @property
    def positions(self) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[None], self.position)

    def collect_facts(self, digest: Digest) -> dict[str, Any]:
        position_facts = compute_position_facts(self.transform, self.position)
        return {keys.SAMPLER_DIGEST: digest(self._original), **position_facts}

    def create_probes(self) -> dict[str, Probe]:
        return create_sampler_probes(self.sampler, make_key_portable(self.key))

    def start(self) -> Chains:
        self.engine.load(self.sampler)
        chains = self.engine.init(self.positions)
        if not all(np.isfinite(x).all() for x in list_floats(self.engine.fetch(chains).state)):
            self._init_eagerly()  # for the sampler's own error message
        return chains


def _check_sampler(sampler: Any) -> None:
    if not all(callable(getattr(sampler, name, None)) for name in ("init", "step")):
        raise TypeError(
            f"sampler must have init(position, key) and step(key, state), got {type(sampler)}."
        )


@partial(bounded_jit, static_argnames=("schedule", "devices"))
def _run_pure(
    program: PartitionedTree,
    key: Array,
    position: Any,
    schedule: Schedule,
    devices: tuple[Any, ...] | None,
) -> RunResult:
    (sampler, transform), (num_draws, num_chains, num_warmup, thin) = program.unpack(), schedule
    check_draws_fit(
        infer_draw_shapes(transform, position), schedule, devices or jax.local_devices()[:1]
    )
    engine = PureEngine(make_key_portable(key), np.arange(num_chains, dtype=np.int32), devices)
    carry = engine.init(program, jax.tree.map(lambda x: x[None], position))
    if num_warmup:
        is_learning = getattr(sampler, "learns_in_warmup", False)
        warmup = StepRange(0, num_warmup, 0, num_warmup)
        carry, _ = engine.advance(program, carry, warmup, 1, is_learning)
    steps = StepRange(num_warmup, schedule.num_steps, num_warmup, thin)
    last, output = engine.advance(program, carry, steps, num_draws)
    return collect_result(output, carry.state, last.state, thin, transform)


def run_pure(
    key: Array,
    sampler: Any,
    position: Any,
    *,
    num_draws: int,
    num_chains: int = 1,
    num_warmup: int = 0,
    thin: int = 1,
    transform: Callable[[Any], Any] | None = None,
    devices: Sequence[Any] | None = None,
) -> RunResult:
    """The draws of `run` from one compiled call, for use inside jit and vmap.

    They stay on the device, and chains are sharded only if `devices` is given. Sharded data, or a
    mesh that is set, decides the devices itself.

    Args:
        key, sampler, position, num_draws, num_chains, num_warmup, thin, transform, devices:
            As in `run`.

    Returns:
        A result whose draws have leaves of shape `(chains, draws, ...)`.

    Examples:
        >>> sampler = js.posterior.mala(
        ...     lambda m, y: (m - y) ** 2 / 2, np.zeros(3), inverse_temperature=3, step_size=0.5
        ... )
        >>> js.chains.run_pure(jax.random.key(0), sampler, 0.0, num_draws=20).draws.shape
        (1, 20)
    """
    _check_sampler(sampler)
    schedule = make_schedule(num_draws, num_chains, num_warmup, thin)
    key, position = check_key(key), convert_position(position)
    sampler = _snapshot_sampler(sampler, position, make_key_portable(key))
    program = PartitionedTree.of((sampler, snapshot_function(transform, position)))
    return _run_pure(program, key, position, schedule, check_devices(devices))


def run(
    key: Array,
    sampler: Any,
    position: Any,
    *,
    num_draws: int,
    num_chains: int = 1,
    num_warmup: int = 0,
    thin: int = 1,
    transform: Callable[[Any], Any] | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
    checkpoint: Any = None,
    checkpoint_seconds: float | None = None,
) -> RunResult:
    """Run `num_chains` chains from `position`, and keep `transform(position)` every `thin` steps.

    Ctrl-C returns what was drawn. Under jit or vmap, this is `run_pure`.

    Args:
        key: One random key.
        sampler: Has `init(position, key)` and `step(key, state)`, as BlackJAX's samplers do.
        position: A pytree of arrays, from which every chain starts.
        num_draws: How many draws each chain keeps.
        num_chains: How many chains run.
        num_warmup: Steps before the first draw.
        thin: Steps for each draw.
        transform: What to keep of a position; by default all of it.
        devices: Where the chains are sharded; by default on all devices. With sharded data, they
            take the axes of its mesh that the rows leave free.
        progress: Whether to show a bar; by default on long runs in terminals and notebooks.
        checkpoint: A directory. The same call then resumes, a larger `num_draws` extends the run,
            and SIGTERM saves before it ends the process.
        checkpoint_seconds: The time between saves; by default 5 s or more.

    Returns:
        A result whose draws have NumPy leaves of shape `(chains, draws, ...)`.

    Examples:
        >>> sampler = js.posterior.mala(
        ...     lambda m, y: (m - y) ** 2 / 2, np.zeros(3), inverse_temperature=3, step_size=0.5
        ... )
        >>> js.run(jax.random.key(0), sampler, 0.0, num_draws=20).draws.shape
        (1, 20)
    """
    _check_sampler(sampler)
    schedule = make_schedule(num_draws, num_chains, num_warmup, thin)
    key, position = check_key(key), convert_position(position)
    if is_tracing(key, sampler, position):
        if checkpoint is not None:
            raise ValueError("checkpoint needs the host loop. Call run outside jit and vmap.")
        return run_pure(
            key, sampler, position, **schedule._asdict(), transform=transform, devices=devices
        )
    uses_threads, rows = isinstance(sampler, SeededSampler), RowSplit.find(sampler)
    with use_chain_mesh(devices, rows):
        transform = snapshot_function(transform, position)
        engine = Engine(key, schedule.num_chains, transform, devices, uses_threads, rows)
        tuner = _FixedSampler(engine, sampler, position, schedule.num_warmup)
        options = Options(progress, checkpoint, checkpoint_seconds)
        result = HostLoop(engine, tuner, schedule, options).run()
    for problem in result.problems():
        warn(problem)
    return result
