"""`sample_model`: the posterior of a NumPyro model, as it is written."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsample._core.checks import check_count, check_key, check_scalar, is_traced
from jaxsample._core.loops import get_varying_axes
from jaxsample.chains.checkpoint import CheckpointError, ConstrainedCheckpoint
from jaxsample.chains.result import warn
from jaxsample.interop.numpyro.arguments import ModelCall, copy_arguments
from jaxsample.interop.numpyro.draws import check_outputs_fit, map_draws
from jaxsample.interop.numpyro.initialization import InitStrategy
from jaxsample.interop.numpyro.result import ModelResult, build_model_functions
from jaxsample.interop.numpyro.sites import Values, use_format_2_coordinates
from jaxsample.interop.numpyro.target import Target
from jaxsample.posterior import PosteriorResult, sample_posterior
from jaxsample.posterior.surrogate.batches import check_rho

_MAX_VERIFIED_CHAINS = 8


def _check_arguments(model: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
    if not callable(model):
        raise TypeError(f"model must be a function that calls numpyro.sample, got {model!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"model_args must be a tuple of the model's arguments, got {type(args).__name__}. "
            "Write a single argument as (x,), and named ones as model_kwargs."
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"model_kwargs must be a dict, got {type(kwargs).__name__}.")
    if reserved := sorted(options.keys() & {"loss_fn", "params", "data", "log_prior"}):
        raise TypeError(f"sample_model takes no {reserved[0]}: it comes from the model.")


def _apply_transform(transform: Callable[[Values], Any], constrain: Partial, params: Values) -> Any:
    return transform(constrain(params))


def _sample_target(key: Array, target: Target, options: dict[str, Any]) -> PosteriorResult:
    if target.rows is None:
        options, plate = dict(options), target.model.layout.plate
        rho, temperature = options.get("rho", "auto"), options.get("inverse_temperature")
        if not isinstance(rho, str):
            if check_rho(rho) < 1:
                reason = target.why_not_split
                warn(f"rho = {rho} is not used, and every step takes all the data: {reason}.")
            options["rho"] = 1
        if temperature is not None and plate:
            temperature = check_scalar("inverse_temperature", temperature, above=0)
            options["inverse_temperature"] = temperature / plate.size
    loss_fn, data = target.build_likelihood()
    params = target.initializer or target.start
    return sample_posterior(key, loss_fn, params, data, log_prior=target.log_prior, **options)


def _iterate_last_positions(result: PosteriorResult) -> Iterator[Values]:
    positions = jax.device_get(result.state.position)
    for chain in range(min(len(result.batch_sizes), _MAX_VERIFIED_CHAINS)):
        yield {name: np.asarray(value)[chain] for name, value in positions.items()}


def _invalidate_unless_split_holds(target: Target, result: PosteriorResult) -> PosteriorResult:
    """A trace cannot start again on all the data, so wrong draws become NaN."""
    if target.rows is None:
        return result
    positions = jax.tree.map(lambda x: x[:_MAX_VERIFIED_CHAINS], result.state.position)
    is_valid = target.is_split_valid(positions)
    draws, state = jax.tree.map(
        lambda x: jnp.where(is_valid, x, np.nan) if jnp.issubdtype(x.dtype, jnp.inexact) else x,
        (result.draws, result.state),
    )
    return dataclasses.replace(result, draws=draws, state=state)


def _sample_call(
    key: Array, call: ModelCall, split: bool, init_strategy: Any, options: dict[str, Any]
) -> ModelResult:
    rho, transform = options.get("rho", "auto"), options.get("transform")
    if is_traced(rho):
        raise TypeError("rho decides shapes, so it cannot be a traced value.")
    target = Target(
        key, call, split, init_strategy, not isinstance(rho, str) and check_rho(rho) < 1
    )
    if transform is None:
        chains = check_count("num_chains", options.get("num_chains", 4))
        count = chains * check_count("num_draws", options.get("num_draws", 1000))
        what, remedy = "draws of every site", "Keep only the sites that you need, with `transform`."
        check_outputs_fit(f"{count:,} {what}", target.constrain, target.start, count, remedy)
        if (path := options.get("checkpoint")) is not None:
            constrain = partial(map_draws, target.constrain)
            options["checkpoint"] = ConstrainedCheckpoint(path, constrain)
    else:
        options["transform"] = Partial(_apply_transform, Partial(transform), target.constrain)

    result = _sample_target(key, target, options)
    if target.is_traced:
        result = _invalidate_unless_split_holds(target, result)
    elif not target.verify_split(_iterate_last_positions(result), in_posterior=True):
        if options.get("checkpoint") is not None or not result.is_complete:
            raise ValueError(
                f"These draws are wrong: in the posterior, {target.why_not_split}. Sample again "
                "with split=False, and with a new directory for any checkpoint."
            )
        result = _sample_target(key, target, options)

    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if transform is None:
        fields |= {
            "draws": map_draws(target.constrain, result.draws),
            "unconstrained": result.draws,
        }
    functions = build_model_functions(target.model, target.constrain)
    by_site = ModelResult(**fields, why_not_split=target.why_not_split, _functions=functions)
    for message in by_site.list_saturation_problems():  # sample_posterior warned of the others
        warn(message)
    return by_site


def sample_model(
    key: Array,
    model: Callable[..., object],
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    init_strategy: InitStrategy | None = None,
    fixed_params: bool | Collection[str] = False,
    split: bool = True,
    **options: Any,
) -> ModelResult:
    """Sample the posterior of a NumPyro model. Discrete latent sites are summed out.

    The rows of the largest plate over observations become examples, so minibatches can be used.
    That split is checked against the model's own log density before and after sampling. Where it
    does not hold, every step uses all the data, and the result's `why_not_split` gives the reason.

    It works under `jit`, `vmap`, `pmap` and `shard_map`, and there it uses all the data unless
    `rho` is given. A fit whose split then fails the check has NaN draws.

    Args:
        key: One random key.
        model: A function that calls `numpyro.sample`.
        model_args: Its positional arguments. Arrays with an axis as long as the plate are data.
        model_kwargs: Its keyword arguments, likewise.
        init_strategy: One of NumPyro's, such as `init_to_value(values=...)`. By default, chains
            start near the unconstrained origin, or in the prior if the density is not finite there.
        fixed_params: The names of the `numpyro.param` sites that are meant to keep their initial
            values, or True for all. Any other that the model uses raises `ValueError`.
        split: False keeps the rows together without trying.
        **options: Those of `sample_posterior`, such as `num_draws` or `warm_start`. A `transform`
            is given one draw, as a dict by site name.

    Returns:
        A result whose `draws[name]` has shape `(chains, draws, ...)`, for each continuous latent
        and each deterministic site. NumPyro's `Predictive` takes `draws` with `batch_ndims=2`.

    Examples:
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> from jaxsample.interop.numpyro import sample_model
        >>> def model(y):
        ...     scale = numpyro.sample("scale", dist.HalfNormal(5.0))
        ...     with numpyro.plate("rows", len(y)):
        ...         numpyro.sample("y", dist.Normal(0.0, scale), obs=y)
        >>> y = np.random.default_rng(0).normal(0, 2, size=1000)
        >>> result = sample_model(jax.random.key(0), model, (y,))
        >>> round(float(result.draws["scale"].mean()))
        2
    """
    key = check_key(key)
    _check_arguments(model, model_args, model_kwargs, options)
    fixed_params = [fixed_params] if isinstance(fixed_params, str) else fixed_params
    axes = get_varying_axes(key)
    call = copy_arguments(
        ModelCall(model, tuple(model_args), model_kwargs or {}, fixed_params, axes)
    )
    try:
        return _sample_call(key, call, split, init_strategy, dict(options))
    except CheckpointError as error:
        try:
            return _sample_call(key, use_format_2_coordinates(call), split, init_strategy, options)
        except CheckpointError:
            raise error from None
