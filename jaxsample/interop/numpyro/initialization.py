"""Starting points at which a model's density is finite."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from numpyro import handlers
from numpyro.infer import init_to_sample, init_to_uniform

from jaxsample._core.compilation import jit_unoptimized
from jaxsample.interop.numpyro import sites
from jaxsample.interop.numpyro.graph import Graph
from jaxsample.interop.numpyro.handlers import ModelContext, Site, isolate_traces
from jaxsample.interop.numpyro.sites import Values
from jaxsample.interop.numpyro.tracing import TracedModel

type InitStrategy = Callable[[Site], Any]

_MAX_ATTEMPTS = 100
# Of uniform noise around the origin. At the origin itself, the units of a network are identical.
_NOISE_RADII = (0.01, 0.0, *[2.0] * _MAX_ATTEMPTS)
_TRACED_NOISE_COUNT = 16


def draw_noise(model: TracedModel, rng: np.random.Generator, radius: float) -> Values:
    return {
        name: np.asarray(rng.uniform(-radius, radius, spec.shape), spec.dtype)
        for name, spec in model.layout.params.items()
    }


def _init_to_prior_mean(site: Site) -> Any:
    """Unlike NumPyro's `init_to_mean`, it never samples, so it adds little to a compilation."""
    bijection, shape = sites.get_bijection(site), sites.get_site_shape(site)
    origin = bijection(jnp.zeros(bijection.inverse_shape(shape)))
    try:
        mean = site["fn"].mean
    except NotImplementedError, ValueError:
        return origin
    return jnp.where(jnp.isfinite(mean).all(), mean, origin)


def _choose_value(strategy: InitStrategy, site: Site) -> tuple[Array, Array]:
    site["value"], shape = None, sites.get_site_shape(site)
    value = strategy(site)
    value = jnp.asarray(init_to_uniform(site) if value is None else value)
    value = sites.select_scan_step(site, value.astype(jnp.result_type(value, float)), len(shape))
    try:
        value = jnp.broadcast_to(value, shape)
    except ValueError:
        raise ValueError(
            f"init_strategy gives site {site['name']!r} a value of shape {value.shape}, but the "
            f"site has shape {shape}."
        ) from None
    return value, sites.get_bijection(site).inv(value)


def _draw_params(model: TracedModel, strategy: InitStrategy, key: Array) -> Values:
    seeded = handlers.seed(ModelContext(model.call, None), key)
    initialized = sites.substitute_latent_sites(seeded, partial(_choose_value, strategy))
    with isolate_traces():
        trace = handlers.trace(initialized).get_trace(*model.call.args, **model.call.kwargs)
    given = getattr(strategy, "keywords", {}).get("values", {})
    if unknown := sorted(given.keys() - trace.keys()):
        raise ValueError(
            f"init_strategy has values for {unknown}, but the model's latent sites are "
            f"{list(model.layout.params)}."
        )
    return {
        name: sites.get_attachment(trace[name]).reshape(spec.shape).astype(spec.dtype)
        for name, spec in model.layout.params.items()
    }


def _trace_strategy(model: TracedModel, strategy: InitStrategy, key: Array) -> Partial:
    """key -> unconstrained parameters."""
    graph = Graph(partial(_draw_params, model, strategy), key)
    return graph.build_function(graph.outputs)


def _is_finite(compute_totals: Partial, params: Values) -> Array:
    leaves = jax.tree.leaves((compute_totals(params), params))
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()


def _search_candidates(
    get_candidate: Callable[[Array], Values], count: int, compute_totals: Partial
) -> Values:
    """The first of `count` candidates that has a finite density, or else the last."""

    def should_continue(index: Array) -> Array:
        return (index < count - 1) & ~_is_finite(compute_totals, get_candidate(index))

    return get_candidate(lax.while_loop(should_continue, lambda index: index + 1, jnp.int32(0)))


def _draw_finite_params(draw: Partial, compute_totals: Partial, key: Array) -> Values:
    return _search_candidates(
        lambda index: draw(jax.random.fold_in(key, index)), _MAX_ATTEMPTS, compute_totals
    )


@jit_unoptimized
def apply_function(function: Partial, argument: Any) -> Any:
    return function(argument)


def create_initializer(model: TracedModel, strategy: InitStrategy, key: Array) -> Partial:
    """key -> a chain's start. As in NumPyro, the strategy is repeated until that is finite."""
    if not callable(strategy):
        raise TypeError(
            "init_strategy must be one of NumPyro's, such as "
            f"numpyro.infer.init_to_value(values=...), got {strategy!r}."
        )
    compute_totals = model.graph.build_function(model.outputs.totals)
    return Partial(_draw_finite_params, _trace_strategy(model, strategy, key), compute_totals)


def generate_default_starts(model: TracedModel) -> Iterator[Values]:
    """Points near the unconstrained origin, then the prior's mean, then draws from the prior."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    yield from (draw_noise(model, rng, radius) for radius in _NOISE_RADII)
    mean = jax.device_get(apply_function(_trace_strategy(model, _init_to_prior_mean, key), key))
    yield jax.tree.map(np.add, mean, draw_noise(model, rng, _NOISE_RADII[0]))
    draw = _trace_strategy(model, init_to_sample, key)
    for attempt_key in jax.random.split(key, _MAX_ATTEMPTS):
        yield jax.device_get(apply_function(draw, attempt_key))
    yield mean  # an error describes the last candidate


def select_traced_start(model: TracedModel) -> Values:
    """The search of `generate_default_starts` in a trace, with noise in place of prior draws."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    noises = [draw_noise(model, rng, radius) for radius in _NOISE_RADII[:_TRACED_NOISE_COUNT]]
    noises = jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *noises)
    mean = _trace_strategy(model, _init_to_prior_mean, key)(key)

    def get_candidate(index: Array) -> Values:
        is_at_mean, row = index >= _TRACED_NOISE_COUNT, index % _TRACED_NOISE_COUNT
        return jax.tree.map(lambda x, noise: jnp.where(is_at_mean, x, 0) + noise[row], mean, noises)

    compute_totals = model.graph.build_function(model.outputs.totals)
    return _search_candidates(get_candidate, 2 * _TRACED_NOISE_COUNT, compute_totals)


def describe_nonfinite_start(model: TracedModel, params: Values) -> str:
    if outside := [name for name, value in params.items() if not np.isfinite(value).all()]:
        return f"The starting value of site {outside[0]!r} is not strictly inside its support."
    terms = jax.device_get(apply_function(model.graph.build_function(model.outputs.terms), params))
    name = next(name for name, term in terms.items() if not np.isfinite(np.sum(term)))
    term = np.atleast_1d(terms[name])
    indices = np.argwhere(~np.isfinite(term))
    if not len(indices):
        return f"The log probability of site {name!r} overflows. Scale the data."
    location = f" in {len(indices):,} of {term.size:,} entries, first on row {indices[0, 0]}"
    return (
        f"The log probability of site {name!r} is {term[*indices[0]]}{location * (term.size > 1)}, "
        "and no starting point had a finite density. Look for NaN in the site's data, or for "
        "values outside its support. If the density is finite elsewhere, start there with "
        "init_strategy=numpyro.infer.init_to_value(values=...)."
    )
