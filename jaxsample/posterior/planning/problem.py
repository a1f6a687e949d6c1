"""The arguments of `sample_posterior`, checked and converted."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsample._core.backend import use_full_precision
from jaxsample._core.checks import check_count, check_scalar, is_traced, is_tracing
from jaxsample._core.compilation import UNOPTIMIZED, bounded_jit
from jaxsample._core.dispatch import fetch_tree, get_namespace
from jaxsample._core.pytree import replace_unchecked
from jaxsample._core.snapshots import Snapshot, snapshot_function
from jaxsample.posterior.adaptation.mass_matrix import MAX_DENSE_SIZE
from jaxsample.posterior.adaptation.state import AdaptationState, WarmupConfig
from jaxsample.posterior.adaptation.target import init_adaptation, init_from_sampler
from jaxsample.posterior.kernels.tuned import TunedSampler
from jaxsample.posterior.model.inputs import check_data, check_params, is_initializer
from jaxsample.posterior.model.inspection import check_indices
from jaxsample.posterior.model.layout import Layout, flatten_model
from jaxsample.posterior.model.model import LogPrior, LossFn, Model, Params, make_model
from jaxsample.posterior.model.structure import analyze_structure, trace_model
from jaxsample.posterior.modes.tempering import check_tempering
from jaxsample.posterior.planning.costs import scale_to_device
from jaxsample.posterior.reparameterization.dataflow import trace_dataflow
from jaxsample.posterior.reparameterization.planning import BijectorPlan, plan_bijector
from jaxsample.posterior.stochastic.sghmc import SGHMC
from jaxsample.posterior.stochastic.streaming import StreamedDataset, open_stream
from jaxsample.posterior.surrogate.batches import check_rho
from jaxsample.posterior.watched_losses import get_model_and_layout


class Problem(NamedTuple):
    model: Model
    config: WarmupConfig
    params: Params  # the first chain's start, as it was given
    transform: Snapshot | None
    positions: Any  # a flat start for each chain
    earlier_sampler: TunedSampler | None = None  # of a warm start
    bijector_plan: BijectorPlan = BijectorPlan()

    def init_state(self) -> AdaptationState:
        state = init_adaptation(self.model, self.config, self.positions)
        if self.earlier_sampler is None:
            return state._replace(bijector=self.bijector_plan.initial)
        return init_from_sampler(self.config, state, self.earlier_sampler)


def load_stream(problem: Problem) -> Problem:
    """The problem with all of its data on the device, as HMC needs."""
    if not isinstance(data := problem.model.data, StreamedDataset):
        return problem
    model = problem.model._replace(data=check_data(data.source.arrays))
    check_indices(model, problem.config.layout.tree(problem.positions[0]))
    return problem._replace(model=model)


def _call_initializer(initializer: Snapshot, key: Array, chain: Any) -> Params:
    return initializer(jax.random.fold_in(jax.random.fold_in(key, 2**31 - 1), chain))


# It runs once for each chain, so optimization would take longer than it saves.
_call_initializer_once = bounded_jit(_call_initializer, compiler_options=UNOPTIMIZED)


def _list_starts(key: Array, params: Any, num_chains: int) -> list[Params]:
    """One for all chains, or one for each."""
    if not is_initializer(params):
        with jax.ensure_compile_time_eval():
            return [check_params(params)]
    try:
        initializer = snapshot_function(params, key)
        if is_tracing(key, initializer):
            indices = np.arange(num_chains, dtype=np.int32)
            stack = jax.vmap(partial(_call_initializer, initializer, key))(indices)
            starts = [jax.tree.map(lambda x, k=k: x[k], stack) for k in range(num_chains)]
        else:
            starts = [
                _call_initializer_once(initializer, key, np.int32(k)) for k in range(num_chains)
            ]
    except jax.errors.JAXTypeError:  # it generates its numbers on the host
        starts = [params(key) for key in jax.random.split(key, num_chains)]
    return [check_params(start) for start in starts]


def _check_optional[Value](
    check: Callable[..., Value], name: str, value: Any, **limits: Any
) -> Value | None:
    if is_traced(value):
        raise TypeError(f"{name} decides shapes or stages, so it cannot be a traced value.")
    return None if value is None else check(name, value, **limits)


def _apply_warm_start(problem: Problem, earlier: Any) -> Problem:
    sampler, config = getattr(earlier, "sampler", None), problem.config
    if not isinstance(sampler, TunedSampler | SGHMC) or getattr(earlier, "state", None) is None:
        raise TypeError(
            "warm_start must be a result of sample_posterior, sample_model or run_warmup that "
            f"holds its sampler and state, got {type(earlier).__name__}."
        )
    layout, state = get_model_and_layout(sampler)[1], fetch_tree(earlier.state)
    keeps_tuning = isinstance(sampler, TunedSampler) and not config.is_stochastic
    positions = (
        state.point.position if keeps_tuning else layout.flat(state.position, get_namespace(state))
    )
    if (layout.structure, layout.shapes) != (config.layout.structure, config.layout.shapes):
        raise ValueError(
            f"warm_start has parameters {layout.structure} with shapes {layout.shapes}, but params "
            f"has {config.layout.structure} with shapes {config.layout.shapes}."
        )
    if positions.ndim != 2:
        raise ValueError("warm_start holds several fits. Pass one, from its select_fit(index).")
    positions = positions[np.arange(config.num_chains) % len(positions)]
    if isinstance(sampler, SGHMC) or not keeps_tuning:
        config = copy.replace(config, starts_from_draws=True)
        return problem._replace(config=config, positions=positions)
    adapts_each_chain = bool(getattr(earlier.settings, "adapts_each_chain", False))
    return problem._replace(
        config=copy.replace(config, is_warm_start=True, adapts_each_chain=adapts_each_chain),
        positions=positions,
        earlier_sampler=fetch_tree(
            replace_unchecked(sampler, kernel=replace_unchecked(sampler.kernel, surrogate=None))
        ),
    )


def prepare_problem(
    key: Array,
    loss_fn: LossFn,
    params: Any,
    data: Any,
    log_prior: LogPrior | None,
    *,
    inverse_temperature: Any = None,
    rho: Any = "auto",
    exact: bool = True,
    num_chains: int = 4,
    num_warmup: int | None = None,
    steps_per_draw: int | None = None,
    target_accept_prob: float | None = None,
    max_num_integration_steps: int = 1024,
    is_network: bool | None = None,
    tempering: bool | None = None,
    warm_start: Any = None,
    transform: Callable[[Any], Any] | None = None,
) -> Problem:
    if isinstance(rho, str) and rho != "auto":
        raise ValueError(f'rho must be "auto" or a number in (0, 1], got {rho!r}.')
    options: dict[str, Any] = {
        "num_chains": check_count("num_chains", num_chains),
        "rho": None
        if isinstance(rho, str)
        else _check_optional(lambda _, x: check_rho(x), "rho", rho),
        "exact": bool(exact),
        "tempering": None if tempering is None else bool(tempering),
        "num_warmup": _check_optional(check_count, "num_warmup", num_warmup, minimum=0),
        "steps_per_draw": _check_optional(check_count, "steps_per_draw", steps_per_draw),
        "target_accept_prob": _check_optional(
            check_scalar, "target_accept_prob", target_accept_prob, above=0, at_most=0.9999
        ),
        "max_num_integration_steps": check_count(
            "max_num_integration_steps", max_num_integration_steps
        ),
    }
    starts = _list_starts(key, params, options["num_chains"])
    stream = data if exact else open_stream(data)
    with jax.ensure_compile_time_eval():  # concrete inputs are checked under jit too
        model, layout = (
            make_model(loss_fn, stream, inverse_temperature, log_prior),
            Layout.of(starts[0]),
        )
    xp = get_namespace(fetch_tree(starts))
    positions = xp.stack([layout.flat(start, xp) for start in starts])
    first = layout.tree(positions[0])
    model, transform = model.take_snapshot(first), snapshot_function(transform, first)
    with use_full_precision():
        if not is_traced(model.loss_fn, model.data, first):
            with jax.ensure_compile_time_eval() if is_tracing() else nullcontext():
                check_indices(model, first)
        jaxpr, sizes = trace_model(model, first), [math.prod(x) for x in layout.shapes]
    structure = scale_to_device(analyze_structure(jaxpr, sizes), options["num_chains"])
    if tempering:
        check_tempering(layout.size, is_network, warm_start)
        is_network = False
    # A small model that only looks like a network is first adapted as an ordinary one.
    is_large = structure.is_network and layout.size > MAX_DENSE_SIZE
    if is_network is not None:
        structure = structure._replace(is_network=bool(is_network))
    adapts_each_chain = is_large if is_network is None else bool(is_network)
    config = WarmupConfig(structure, layout, **options, adapts_each_chain=adapts_each_chain)
    positions = positions[np.arange(config.num_chains) % len(positions)]
    problem = Problem(model, config, starts[0], transform, positions)
    problem = problem if config.is_stochastic else load_stream(problem)
    if warm_start is not None:
        return _apply_warm_start(problem, warm_start)
    if adapts_each_chain or config.is_stochastic:
        return problem
    flat_model, (loss, prior) = flatten_model(problem.model, layout), trace_dataflow(jaxpr, sizes)
    plan = plan_bijector(flat_model, config, positions[0], loss, prior, is_tracing(key, problem))
    return problem._replace(bijector_plan=plan)
