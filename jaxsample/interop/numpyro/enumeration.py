"""Discrete latent sites, summed out by NumPyro's enumeration. It needs funsor."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.util import _validate_model
lazy import funsor
lazy from numpyro.contrib import funsor as numpyro_funsor

from jaxsample._core.checks import is_traced
from jaxsample._core.extras import import_extra
from jaxsample.interop.numpyro.arguments import ModelCall
from jaxsample.interop.numpyro.handlers import Site, UnsupportedModelError


class Enumeration(NamedTuple):
    discrete_sites: list[str]
    coupled_sites: list[str]  # those, and the sites whose distributions depend on them
    name: str  # of the one term that replaces all the coupled sites
    is_observed: bool
    frames: list[Any]  # the plates over which that term factorizes
    first_available_dim: int
    history_length: int  # how many earlier steps of a scan a site depends on


def check_enumerable(site: Site) -> None:
    name, distribution = site["name"], site["fn"]
    lower_bound = getattr(distribution.support, "lower_bound", 0)
    if not distribution.has_enumerate_support:
        raise UnsupportedModelError(
            f"Site {name!r} is discrete and not observed, and NumPyro cannot enumerate its "
            "support. Pass its data with obs=, or give it a finite support, as Categorical has."
        )
    if not is_traced(lower_bound) and np.any(lower_bound):
        raise UnsupportedModelError(
            f"Site {name!r} is discrete and starts at {lower_bound}, but NumPyro enumerates from "
            "0. Start it at 0, and add the offset to its value."
        )


def strip_history_prefix(name: str) -> str:
    """Under scan, NumPyro gives the first steps of a site names of their own."""
    return re.sub("^(_PREV_)+", "", name)


def _enumerate_model(model: Callable, values: dict[str, Any], first_available_dim: int) -> Callable:
    enumerated = numpyro_funsor.enum(numpyro_funsor.config_enumerate(model), first_available_dim)
    return handlers.substitute(enumerated, data=values)


def plan_enumeration(
    model: Callable, call: ModelCall, trace: dict[str, Site], discrete_sites: list[str]
) -> Enumeration:
    """`trace` is from a run of `model` that did not enumerate."""
    import_extra("funsor", "numpyro")
    samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
    try:
        _validate_model(samples, plate_warning="error")
    except ValueError as error:
        raise UnsupportedModelError(
            f"To sum out site {discrete_sites[0]!r}, every batch axis needs a plate. {error}"
        ) from None
    dims = [frame.dim for site in samples.values() for frame in site["cond_indep_stack"]]
    first_available_dim = min(dims, default=0) - 1
    values = {
        name: site["value"]
        for name, site in samples.items()
        if not site["is_observed"] and name not in discrete_sites
    }
    with numpyro_funsor.plate_to_enum_plate():
        enumerated = numpyro_funsor.trace(_enumerate_model(model, values, first_available_dim))
        enumerated_trace = enumerated.get_trace(*call.args, **call.kwargs)
    dependent = {
        strip_history_prefix(name)
        for name, site in enumerated_trace.items()
        for variable in site.get("infer", {}).get("dim_to_name", {}).values()
        if strip_history_prefix(variable) in discrete_sites
    }
    coupled = {
        name: x for name, x in samples.items() if name in dependent or name in discrete_sites
    }
    observed = [name for name, site in coupled.items() if site["is_observed"]]
    frames = [
        frame
        for frame in samples[discrete_sites[0]]["cond_indep_stack"]
        if all(
            frame in site["cond_indep_stack"] and not site.get("_control_flow_done")
            for site in coupled.values()
        )
    ]
    history = max(name.count("_PREV_") + 1 for name in enumerated_trace) // 2
    name = "+".join(observed or discrete_sites)
    return Enumeration(
        discrete_sites, list(coupled), name, bool(observed), frames, first_available_dim, history
    )


def compute_marginal_log_prob(
    model: Callable, call: ModelCall, values: dict[str, Any], enumeration: Enumeration
) -> Array:
    """Of the coupled sites given the continuous `values`, with an axis for each of its plates."""

    def is_uncoupled(site: Site) -> bool:
        is_sample = site["type"] == "sample"
        return is_sample and strip_history_prefix(site["name"]) not in enumeration.coupled_sites

    enumerated = _enumerate_model(model, values, enumeration.first_available_dim)
    coupled = handlers.block(enumerated, hide_fn=is_uncoupled)
    if not enumeration.frames:
        return numpyro_funsor.log_density(coupled, call.args, dict(call.kwargs), {})[0]
    with numpyro_funsor.plate_to_enum_plate():
        trace = numpyro_funsor.trace(coupled).get_trace(*call.args, **call.kwargs)
    factors, plates = [], set[str]()
    for site in filter(lambda site: site["type"] == "sample", trace.values()):
        log_prob = site["fn"].log_prob(site["value"])
        log_prob = log_prob if site["scale"] is None else site["scale"] * log_prob
        dim_to_name = site["infer"]["dim_to_name"]
        log_prob = log_prob if dim_to_name else log_prob.reshape(())
        factors.append(funsor.to_funsor(log_prob, funsor.Real, dim_to_name))
        plates.update(frame.name for frame in site["cond_indep_stack"])
    name_to_dim = {frame.name: frame.dim for frame in enumeration.frames}
    inner_plates = frozenset(plates - name_to_dim.keys())
    eliminated = inner_plates.union(enumeration.discrete_sites)
    with funsor.interpretations.lazy:
        marginal = funsor.sum_product.sum_product(
            funsor.ops.logaddexp, funsor.ops.add, factors, eliminated, inner_plates
        )
    log_prob = funsor.to_data(funsor.optimizer.apply_optimizer(marginal), name_to_dim)
    return jnp.array(log_prob, ndmin=-min(name_to_dim.values()))
